//! Looks up countries and regions in the built-in tables of carbon intensity. `data/README.md`
//! gives their sources.

use candle_meter_record::{Intensity, Place};
use csv::StringRecord;

use super::setting::{GridError, Setting};

const COUNTRIES: &str = include_str!("../../data/countries.csv");
const REGIONS: &str = include_str!("../../data/regions.csv");
const EMBER: &str = "Ember, through Our World in Data";
/// The mean of the countries, weighted by what each generates.
const WORLD_G_PER_KWH: f64 = 457.9;
const WORLD_YEAR: u16 = 2025;
const CLOUDS: [&str; 3] = ["gcp", "aws", "azure"];
/// No place's name is longer. The limit bounds the time spent on finding similar names.
const MAX_NAME_CHARS: usize = 80;

pub(super) struct Country {
    pub(super) alpha3: String,
    alpha2: String,
    name: String,
    g_per_kwh: Option<f64>,
    year: Option<u16>,
    aliases: String,
}

pub(super) struct Region {
    /// A cloud provider, or a country's code.
    group: String,
    id: String,
    pub(super) country: String,
    g_per_kwh: Option<f64>,
    year: Option<u16>,
    publisher: Option<&'static str>,
}

pub(super) fn countries() -> Vec<Country> {
    let country = |row: &StringRecord| Country {
        alpha3: row[0].to_owned(),
        alpha2: row[1].to_owned(),
        name: row[2].to_owned(),
        g_per_kwh: row[3].parse().ok(),
        year: row[4].parse().ok(),
        aliases: row[5].to_owned(),
    };
    rows(COUNTRIES).iter().map(country).collect()
}

pub(super) fn regions() -> Vec<Region> {
    let region = |row: &StringRecord| Region {
        group: row[0].to_owned(),
        id: row[1].to_owned(),
        country: row[2].to_owned(),
        g_per_kwh: row[3].parse().ok(),
        year: row[4].parse().ok(),
        publisher: publisher_name(&row[5]),
    };
    rows(REGIONS).iter().map(region).collect()
}

/// The rows of a built-in table. They are not read with serde, which is slow to compile. Tests check
/// the order of the columns, and that every row is read.
fn rows(table: &str) -> Vec<StringRecord> {
    let reader = csv::Reader::from_reader(table.as_bytes());
    reader.into_records().flatten().collect()
}

pub(super) fn world() -> Intensity {
    Intensity {
        g_per_kwh: WORLD_G_PER_KWH,
        source: format!("world average of {EMBER}"),
        year: Some(WORLD_YEAR),
        assumed: true,
        ..Intensity::default()
    }
}

pub(super) fn country(setting: &Setting) -> Result<Intensity, GridError> {
    let (countries, wanted) = (countries(), key(&setting.value));
    let found = countries
        .iter()
        .find(|country| country.names().any(|name| key(name) == wanted));
    found.map(Country::intensity).ok_or_else(|| {
        let candidate = |country: &Country| {
            let label = format!("{} ({})", country.name, country.alpha3);
            (label, country.names().map(key).collect())
        };
        let near = nearest(&wanted, countries.iter().map(candidate).collect());
        setting.invalid(format!(
            "no country has that name or code. The nearest are {near}"
        ))
    })
}

pub(super) fn region(setting: &Setting) -> Result<Intensity, GridError> {
    let (regions, wanted) = (regions(), key(&setting.value));
    let keys = |region: &Region| vec![key(&region.label()), key(&region.id)];
    let mut found: Vec<_> = regions
        .iter()
        .filter(|region| keys(region).contains(&wanted))
        .collect();
    // Only a dash tells Google's us-east1 from Amazon's us-east-1.
    if found.len() > 1 {
        found.retain(|region| region.id.eq_ignore_ascii_case(&setting.value));
    }
    let [region] = found[..] else {
        let candidate = |region: &Region| (region.label(), keys(region));
        let near = nearest(&wanted, regions.iter().map(candidate).collect());
        return Err(setting.invalid(format!(
            "no single region has that name. The nearest are {near}"
        )));
    };
    Ok(region.intensity(country(&Setting::new(&setting.origin, &region.country))?))
}

impl Country {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let own = [&*self.alpha3, &self.alpha2, &self.name];
        own.into_iter().chain(self.aliases.split_terminator('|'))
    }

    fn intensity(&self) -> Intensity {
        let mut place = Place::default();
        (place.country, place.country_code) = (self.name.clone(), self.alpha3.clone());
        let place = Some(place);
        match self.g_per_kwh {
            Some(g_per_kwh) => Intensity {
                g_per_kwh,
                source: EMBER.to_owned(),
                year: self.year,
                place,
                ..Intensity::default()
            },
            None => Intensity { place, ..world() },
        }
    }
}

impl Region {
    pub(super) fn label(&self) -> String {
        format!("{}:{}", self.group, self.id)
    }

    fn intensity(&self, mut intensity: Intensity) -> Intensity {
        let place = intensity.place.get_or_insert_default();
        place.cloud = CLOUDS.contains(&&*self.group).then(|| self.group.clone());
        place.region = Some(self.id.clone());
        match self.g_per_kwh.zip(self.publisher) {
            Some((g_per_kwh, publisher)) => Intensity {
                g_per_kwh,
                source: publisher.to_owned(),
                year: self.year,
                ..intensity
            },
            None => Intensity {
                source: format!("all of {}, by {}", place.country, intensity.source),
                ..intensity
            },
        }
    }
}

pub(super) fn publisher_name(code: &str) -> Option<&'static str> {
    match code {
        "google" => Some("Google's region-carbon-info"),
        "ccf" => Some("Cloud Carbon Footprint"),
        "egrid" => Some("the EPA's eGRID"),
        "eccc" => Some("Environment and Climate Change Canada"),
        _ => None,
    }
}

/// Normalises a name for comparison, dropping case, spaces and punctuation.
pub(super) fn key(name: &str) -> String {
    let letters = name.chars().filter(|c| c.is_alphanumeric());
    letters
        .flat_map(char::to_lowercase)
        .take(MAX_NAME_CHARS)
        .collect()
}

/// The labels of the three places most similar to `wanted`. Each place is a label and its keys.
fn nearest(wanted: &str, places: Vec<(String, Vec<String>)>) -> String {
    let similarity = |key: &String| strsim::normalized_damerau_levenshtein(wanted, key);
    let (mut scores, mut labels) = (Vec::new(), Vec::new());
    for (label, keys) in places {
        let score = keys.iter().map(similarity).fold(0.0, f64::max);
        let rank = scores.partition_point(|&other| other >= score);
        scores.insert(rank, score);
        labels.insert(rank, label);
    }
    labels.truncate(3);
    labels.join(", ")
}

//! The built-in intensities. `data/README.md` says where they are from.

use candle_meter_record::{Intensity, Place};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{GridError, Setting};

const COUNTRIES: &str = include_str!("../../data/countries.csv");
const REGIONS: &str = include_str!("../../data/regions.csv");
const EMBER: &str = "Ember, through Our World in Data";
/// The mean of the countries, weighted by what each generates.
const WORLD_G_PER_KWH: f64 = 457.9;
const WORLD_YEAR: u16 = 2025;
const CLOUDS: [&str; 3] = ["gcp", "aws", "azure"];
/// No name is longer, and comparing costs time in proportion.
const MAX_NAME_CHARS: usize = 80;

#[derive(Deserialize)]
pub(super) struct Country {
    pub(super) alpha3: String,
    alpha2: String,
    name: String,
    g_per_kwh: Option<f64>,
    year: Option<u16>,
    aliases: String,
}

#[derive(Deserialize)]
pub(super) struct Region {
    /// A cloud, or a country's code.
    group: String,
    id: String,
    pub(super) country: String,
    g_per_kwh: Option<f64>,
    year: Option<u16>,
    source: Option<Publisher>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Publisher {
    Google,
    Ccf,
    Egrid,
    Eccc,
}

pub(super) fn countries() -> Vec<Country> {
    rows(COUNTRIES)
}

pub(super) fn regions() -> Vec<Region> {
    rows(REGIONS)
}

/// A test holds that every row is read.
fn rows<T: DeserializeOwned>(table: &str) -> Vec<T> {
    let reader = csv::Reader::from_reader(table.as_bytes());
    reader.into_deserialize().flatten().collect()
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
        let label = |country: &Country| format!("{} ({})", country.name, country.alpha3);
        let near = nearest(
            &wanted,
            &countries,
            |country| country.names().map(key).collect(),
            label,
        );
        setting.refuse(format!(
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
        let near = nearest(&wanted, &regions, keys, Region::label);
        return Err(setting.refuse(format!(
            "no one region has that name. The nearest are {near}"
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
        match self.g_per_kwh.zip(self.source) {
            Some((g_per_kwh, publisher)) => Intensity {
                g_per_kwh,
                source: publisher.name().to_owned(),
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

impl Publisher {
    fn name(self) -> &'static str {
        match self {
            Self::Google => "Google's region-carbon-info",
            Self::Ccf => "Cloud Carbon Footprint",
            Self::Egrid => "the EPA's eGRID",
            Self::Eccc => "Environment and Climate Change Canada",
        }
    }
}

/// A name without its case, spaces and punctuation.
pub(super) fn key(name: &str) -> String {
    let letters = name.chars().filter(|c| c.is_alphanumeric());
    letters
        .flat_map(char::to_lowercase)
        .take(MAX_NAME_CHARS)
        .collect()
}

/// The labels of the three places whose keys are most like `wanted`.
fn nearest<T>(
    wanted: &str,
    places: &[T],
    keys: impl Fn(&T) -> Vec<String>,
    label: impl Fn(&T) -> String,
) -> String {
    let likeness = |place: &T| {
        let scores = keys(place).into_iter();
        scores
            .map(|key| strsim::normalized_damerau_levenshtein(wanted, &key))
            .fold(0.0, f64::max)
    };
    let mut ranked: Vec<_> = places
        .iter()
        .map(|place| (likeness(place), place))
        .collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked
        .into_iter()
        .take(3)
        .map(|(_, place)| label(place))
        .collect::<Vec<_>>()
        .join(", ")
}

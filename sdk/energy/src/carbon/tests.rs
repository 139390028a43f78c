//! Tests of the built-in intensities, and of reading a user's settings and CSV files.

use super::*;

const STARTED: &str = "2026-03-13T00:30:00Z";

fn resolve(choice: GridChoice) -> Result<Grid, String> {
    let grid = choice.resolve(STARTED.parse().unwrap(), None);
    grid.map_err(|error| error.to_string())
}

fn given(value: &str) -> Option<Setting> {
    Some(Setting::new("it", value))
}

fn of_country(name: &str) -> Result<Intensity, String> {
    let country = given(name);
    Ok(resolve(GridChoice {
        country,
        ..GridChoice::default()
    })?
    .intensity)
}

fn of_region(name: &str) -> Result<Intensity, String> {
    let region = given(name);
    Ok(resolve(GridChoice {
        region,
        ..GridChoice::default()
    })?
    .intensity)
}

fn own(value: &str) -> Result<Intensity, String> {
    let intensity = given(value);
    Ok(resolve(GridChoice {
        intensity,
        ..GridChoice::default()
    })?
    .intensity)
}

/// Each row as hours from the day's start, and its intensity.
fn hours_of(file: impl AsRef<[u8]>) -> Result<Vec<(f64, f64)>, String> {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, file).unwrap();
    let midnight: Timestamp = "2026-03-13T00:00Z".parse().unwrap();
    let row = |(time, value): (Timestamp, f64)| {
        (
            time.duration_since(midnight).as_secs_f64() / 3600.0,
            (value * 1e3).round() / 1e3,
        )
    };
    Ok(own(path.to_str().unwrap())?
        .hourly
        .unwrap()
        .rows
        .into_iter()
        .map(row)
        .collect())
}

#[test]
fn every_name_in_the_tables_leads_to_its_own_row() {
    let lines = |table: &str| table.lines().count() - 1;
    assert_eq!(
        places::countries().len(),
        lines(include_str!("../../data/countries.csv"))
    );
    assert_eq!(
        places::regions().len(),
        lines(include_str!("../../data/regions.csv"))
    );
    let mut owners = std::collections::HashMap::new();
    for country in places::countries() {
        for name in country.names() {
            let owner = owners
                .entry(places::key(name))
                .or_insert(country.alpha3.clone());
            assert_eq!(*owner, country.alpha3, "{name}");
        }
    }
    for region in places::regions() {
        let intensity = of_region(&region.label()).unwrap();
        assert!(!intensity.assumed && (1.0..1500.0).contains(&intensity.g_per_kwh));
        assert_eq!(intensity.place.unwrap().country_code, region.country);
    }
}

#[test]
fn the_tables_have_the_columns_and_numbers_that_are_expected() {
    for (table, header) in [
        (
            include_str!("../../data/countries.csv"),
            "alpha3,alpha2,name,g_per_kwh,year,aliases",
        ),
        (
            include_str!("../../data/regions.csv"),
            "group,id,country,g_per_kwh,year,source",
        ),
    ] {
        assert_eq!(table.lines().next(), Some(header));
        for row in csv::Reader::from_reader(table.as_bytes()).records() {
            let row = row.unwrap();
            assert!(
                row[3].is_empty() || row[3].parse::<f64>().is_ok(),
                "{row:?}"
            );
            assert!(
                row[4].is_empty() || row[4].parse::<u16>().is_ok(),
                "{row:?}"
            );
        }
    }
    for region in include_str!("../../data/regions.csv").lines().skip(1) {
        let (_, source) = region.rsplit_once(',').unwrap();
        assert!(
            source.is_empty() || places::publisher_name(source).is_some(),
            "{region}"
        );
    }
}

#[test]
fn a_countrys_codes_and_names_agree() {
    let france = of_country("France").unwrap();
    assert_eq!((france.g_per_kwh, france.year), (41.44, Some(2025)));
    for name in ["FR", "fra", " FRANCE ", "French Republic"] {
        assert_eq!(of_country(name).unwrap(), france);
    }
    for (name, code) in [
        ("uk", "GBR"),
        ("U.S.A.", "USA"),
        ("Côte d'Ivoire", "CIV"),
        ("NA", "NAM"),
    ] {
        assert_eq!(of_country(name).unwrap().place.unwrap().country_code, code);
    }
}

#[test]
fn regions_go_by_their_real_ids() {
    for (name, g_per_kwh) in [
        ("aws:eu-west-3", 51.1),
        ("AWS/EU-WEST-3", 51.1),
        ("azure:francecentral", 51.28),
        ("France Central", 51.28),
        ("azure:centralindia", 708.2),
        ("us-east1", 575.77),
        ("us-east-1", 379.07),
        ("can:British Columbia", 18.0),
    ] {
        assert_eq!(of_region(name).unwrap().g_per_kwh, g_per_kwh, "{name}");
    }
}

#[test]
fn a_figure_that_stands_in_for_another_says_so() {
    let nowhere = resolve(GridChoice::default()).unwrap().intensity;
    assert!(nowhere.assumed && nowhere.source.contains("world average"));
    assert!(of_country("Monaco").unwrap().assumed);
    let new_region = of_region("aws:eu-south-2").unwrap();
    assert_eq!(new_region.g_per_kwh, of_country("Spain").unwrap().g_per_kwh);
    assert!(new_region.source.starts_with("all of Spain"));
}

#[test]
fn an_unknown_place_is_refused_with_the_nearest_names() {
    assert!(
        of_country("Germny")
            .unwrap_err()
            .contains("nearest are Germany (DEU)")
    );
    assert!(
        of_region("gcp:europe-west9-a")
            .unwrap_err()
            .contains("nearest are gcp:europe-west9")
    );
    assert!(of_region("aws:europe-west9").is_err());
    assert!(of_region("France").unwrap_err().contains("is a country"));
    assert!(of_country("Texas").unwrap_err().contains("is a region"));
    assert!(
        of_region("useast1")
            .unwrap_err()
            .contains("gcp:us-east1, aws:us-east-1")
    );
    assert!(of_country("").is_err() && of_country(&"x".repeat(1 << 20)).is_err());
}

#[test]
fn impossible_figures_are_refused() {
    let pue = |value| {
        resolve(GridChoice {
            pue: given(value),
            ..GridChoice::default()
        })
    };
    assert_eq!(pue("1,2").unwrap().pue, 1.2);
    assert_eq!(own("0").unwrap().g_per_kwh, 0.0);
    for value in ["0.5", "120", "NaN", "inf", "high"] {
        assert!(pue(value).unwrap_err().contains("from 1 to 10"), "{value}");
    }
    for value in ["-1", "NaN", "50000", "1,200", "absent.csv"] {
        assert!(own(value).unwrap_err().contains("grams of CO2e"), "{value}");
    }
}

#[test]
fn an_hourly_file_may_be_saved_in_many_ways() {
    let electricity_maps = "Datetime (UTC),Country,Carbon intensity gCO₂eq/kWh (direct),\
        Carbon intensity gCO₂eq/kWh (Life cycle),Carbon-free energy percentage (CFE%)\n\
        2026-03-13 00:00:00,France,9,56.5,90\n2026-03-13 13:00:00,France,9,70,90";
    let clean = "timestamp,g_co2e_per_kwh\n2026-03-13T00:00:00Z,56.5\n2026-03-13T13:00:00Z,70\n";
    let utf16 = format!("\u{feff}{}", clean.replace(',', "\t"));
    assert_eq!(
        hours_of(
            utf16
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>()
        ),
        hours_of(clean)
    );
    for file in [
        clean,
        electricity_maps,
        "Carbon intensity by hour\n\n# Notes\nTIME;INTENSITY\r\n13.03.2026 13:00;70\r\n;\r\n13.03.2026;56,5\r\n",
        "time,intensity\n3/13/26 12:00 AM,56.5\n3/13/26 1:00 PM,70\n3/13/26 2:00 PM,N/A\n",
        "date,time,gCO2/kWh\n13/03/2026,00:00,56.5\n13/03/2026,13:00,70\n",
        "time,intensity\n2026/03/13 00:00,56.5\n13 Mar 2026 13:00 UTC,70\n",
        "time|kgCO2e/kWh\n1773360000|0.0565\n2026-03-13 15:00+02:00|0.07\n",
        "time,tCO2/MWh,price_eur_mwh\n2026-03-13,0.0565,9\n2026-03-13 13:00,0.07,9\nTotal,1,18",
        "time,co2,consumption_kwh\n2026-03-13,56.5,85\n2026-03-13 13:00,70,85",
        "Time (UTC+8),moer_g_per_kwh\n2026-03-13 08:00,56.5\n2026-03-13 21:00,70",
        "Time GMT-03:30,gCO2eqPerkWh\n2026-03-12 20:30,56.5\n2026-03-13 09:30,70",
        "end_time,start_time,Intensity (background)\n-,2026-03-13,56.5\n-,2026-03-13 13:00,70",
        "point_time,lbs/MWh\n2026-03-12T23:00Z,1\n2026-03-13T00:00Z,124.5612\n2026-03-13T13:00Z,154.3236\n",
    ] {
        assert_eq!(
            hours_of(file),
            Ok(vec![(0.0, 56.5), (13.0, 70.0)]),
            "{file}"
        );
    }
}

#[test]
fn an_hourly_file_that_is_unclear_is_refused_with_the_cause() {
    let table = |rows: &str| format!("time,intensity\n{rows}");
    for (file, cause) in [
        (String::new(), "no header"),
        ("2026-03-13T00:00Z,56".to_owned(), "no header"),
        (
            "time,FR intensity,DE intensity".to_owned(),
            "more than one of its columns",
        ),
        (
            "time,price_eur_mwh,Low carbon percentage".to_owned(),
            "no header",
        ),
        ("hour ending,intensity".to_owned(), "starting time"),
        ("time,co2_kg".to_owned(), "unit of its column"),
        ("time,gCO2/MJ".to_owned(), "unit of its column"),
        (
            "Time (CET),intensity\n2026-03-13 01:00,5".to_owned(),
            "local zone",
        ),
        (table(""), "no rows"),
        (table("soon,56"), "line 2 has \"soon\" for a time"),
        (table("01/02/2026 00:00,56"), "either way round"),
        (table("2026-03-13T00:00Z,-3"), "for an intensity"),
        (
            table("2026-03-13T00:00Z,\"1,200\""),
            "decimals or thousands",
        ),
        (table("2026-03-13T00:00Z,56,5"), "more cells"),
        (
            table("2026-03-13T00:00Z,56\n2026-03-13T00:00Z,57"),
            "two intensities",
        ),
        (
            table("2025-03-13T00:00Z,56"),
            "covers the run's start at 2026-03-13T00:30:00Z",
        ),
        (table(&" ".repeat(33 << 20)), "over the limit"),
    ] {
        let error = hours_of(file).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_column_of_units_is_honoured_or_the_ambiguity_is_named() {
    let of = |header: &str, cells: &str| hours_of(format!("{header}\n2026-03-13T00:00Z,{cells}"));
    for (header, cells, g_per_kwh) in [
        ("time,value,units", "950,lbs_co2_per_mwh", 430.913),
        ("time,intensity,Intensity Unit", "0.35,kg/kWh", 350.0),
        ("time,value,measure", "950,lbs_co2_per_mwh", 430.913),
        ("time,moer,unit", "400,gCO2eq/kWh", 400.0),
        ("time,g_co2e_per_kwh,unit", "400,kg/MWh", 400.0),
    ] {
        assert_eq!(of(header, cells), Ok(vec![(0.0, g_per_kwh)]), "{header}");
    }
    for (header, cells, cause) in [
        ("time,value,units", "95,percentile", "line 2 has the unit"),
        ("time,g_co2e_per_kwh,unit", "950,lb/MWh", "not the header's"),
        ("Emissions in lb/MWh\ntime,value", "950", "above its header"),
    ] {
        assert!(of(header, cells).unwrap_err().contains(cause), "{header}");
    }
}

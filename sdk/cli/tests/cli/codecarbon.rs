//! `export --to codecarbon`. The check against codecarbon itself is `tests/codecarbon/run`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::invented::{ALONE, Rank};
use crate::{JOULES, run, store};

const ID: &str = "00000000-0000-4000-8000-000000000001";

fn folder_with(stored: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", stored);
    folder
}

fn export(folder: &Path, arguments: &[&str]) -> Result<String, String> {
    run(
        folder,
        "export",
        &[&["--to", "codecarbon"], arguments].concat(),
    )
}

/// What an export adds to a file that holds `old`.
fn added_to(old: &[u8]) -> Result<String, String> {
    let folder = folder_with(JOULES);
    let file = folder.path().join("emissions.csv");
    fs::write(&file, old).unwrap();
    let outcome = export(folder.path(), &["run", "-o", "emissions.csv"]);
    let added = fs::read(&file).unwrap().strip_prefix(old).unwrap().to_vec();
    assert!(outcome.is_ok() || added.is_empty());
    outcome.map(|_| String::from_utf8(added).unwrap())
}

#[test]
fn a_row_is_in_codecarbons_units_with_the_pue_in_each_part() {
    let table = export(
        folder_with(JOULES).path(),
        &["run", "--region", "aws:eu-west-3"],
    )
    .unwrap();
    let (header, row) = table.trim_end().split_once('\n').unwrap();
    let row: HashMap<_, _> = header.split(',').zip(row.split(',')).collect();
    for (column, text) in [
        ("timestamp", "2026-01-02T06:00:04"),
        ("project_name", "made-up"),
        ("run_id", ID),
        ("country_iso_code", "FRA"),
        ("cloud_region", "eu-west-3"),
        ("on_cloud", "Y"),
        ("gpu_model", "1 x Made-up GPU"),
        ("ram_energy", ""),
    ] {
        assert_eq!(row[column], text, "{column}");
    }
    let kwh = 1.5 / 3.6e6;
    for (column, number) in [
        ("duration", 10.0),
        // Its last reading was 50 W.
        ("gpu_power", 165.0 * 1.5),
        ("gpu_energy", 1650.0 * kwh),
        ("energy_consumed", 1750.0 * kwh),
        ("emissions", 1750.0 * kwh * 0.0511),
        ("emissions_rate", 175.0 * kwh * 0.0511),
    ] {
        assert!(
            (row[column].parse::<f64>().unwrap() / number - 1.0).abs() < 1e-9,
            "{column}"
        );
    }
}

#[test]
fn the_cpu_count_is_the_quota_with_its_fraction() {
    let count = |stored: &str| {
        let table = export(folder_with(stored).path(), &["run"]).unwrap();
        let (header, row) = table.split_once('\n').unwrap();
        let row: HashMap<_, _> = header.split(',').zip(row.split(',')).collect();
        row["cpu_count"].to_owned()
    };
    let pod = r#""allowed_threads":1,"allowed_cpus":1.5"#;
    assert_eq!(count(&JOULES.replace(r#""allowed_threads":4"#, pod)), "1.5");
    assert_eq!(count(JOULES), "4");
}

#[test]
fn the_header_is_the_same_whatever_the_run_knows() {
    let header = |stored: &str| {
        let table = export(folder_with(stored).path(), &["run"]).unwrap();
        assert!(table.lines().all(|line| line.split(',').count() == 38));
        table.lines().next().unwrap().to_owned()
    };
    let bare = JOULES
        .replace("\"gpu\",", "\"ram\",")
        .replace("cuda:0", "cpu");
    assert_eq!(
        header(&bare.replace("\"process_cpu_ns\"", "\"x\"")),
        header(JOULES)
    );
}

#[test]
fn a_row_goes_under_the_header_and_in_the_manner_that_a_file_has() {
    let added = |old: &str| added_to(old.as_bytes()).unwrap();
    let row = |separator: &str, pue: &str| ["10", "", pue, ID].join(separator);
    let without_emissions =
        |line: String, separator| line.split_once(separator).unwrap().1.to_owned();

    let plain = added("emissions,duration,my note,pue,run_id\n1,2,3,4,5");
    assert!(plain.starts_with("\n0.00026"));
    assert_eq!(without_emissions(plain, ','), row(",", "1.5") + "\n");

    let resaved = added("\u{feff}Runs\r\n\r\nEmissions;Duration;x;PUE;Run ID\r\n0,5;2;3;4;5\r\n");
    assert!(resaved.starts_with("0,00026"));
    assert_eq!(without_emissions(resaved, ';'), row(";", "1,5") + "\r\n");

    assert!(added("emissions,duration\r1,2\r").ends_with(",10\r"));
    assert!(added("").starts_with("timestamp,project_name,"));
    assert_eq!(
        added(&format!("emissions,duration,run_id\n1,10,{ID}\n")),
        ""
    );
}

#[test]
fn the_row_of_a_run_that_was_still_going_is_replaced_in_its_place() {
    let folder = folder_with(JOULES);
    let file = folder.path().join("emissions.csv");
    let around = |row: &str| {
        format!("Runs\r\nduration;note;run_id;emissions\r\n1,5;a;x;0,5\r\n{row}\r\n3;b;y;4")
    };
    fs::write(&file, around(&format!("2,5;\"mine; too\";{ID};0,00006"))).unwrap();
    export(folder.path(), &["run", "-o", "emissions.csv"]).unwrap();
    let table = fs::read_to_string(&file).unwrap();
    let row = table.lines().nth(3).unwrap();
    assert!(
        row.starts_with(&format!("10;\"mine; too\";{ID};0,00026")),
        "{row}"
    );
    assert_eq!(table, around(row));
}

#[test]
fn a_job_whose_ranks_have_their_own_rows_is_not_counted_again() {
    let folder = tempfile::tempdir().unwrap();
    (0..2).for_each(|rank| {
        Rank {
            rank,
            ranks: 2,
            ..ALONE
        }
        .store(folder.path())
    });
    let rows = "emissions,duration,run_id\n1,4,id-0\n1,4,id-1\n";
    fs::write(folder.path().join("emissions.csv"), rows).unwrap();
    export(folder.path(), &["run", "-o", "emissions.csv"]).unwrap();
    assert_eq!(
        fs::read_to_string(folder.path().join("emissions.csv")).unwrap(),
        rows
    );
}

#[test]
fn a_file_of_another_kind_is_left_alone() {
    let utf16: Vec<_> = "\u{feff}emissions,duration\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for old in [b"step,loss\n1,2\n", JOULES.as_bytes(), &utf16] {
        assert!(added_to(old).unwrap_err().contains("not a codecarbon file"));
    }
}

#[test]
fn a_name_stays_text_in_a_spreadsheet() {
    let folder = folder_with(&JOULES.replace("made-up", "=1+1,\\\"\\n"));
    assert!(
        export(folder.path(), &["run"])
            .unwrap()
            .contains(",\"'=1+1,\"\"\n\",")
    );
}

#[test]
fn many_processes_at_once_write_one_header_and_whole_rows() {
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for number in 10..26 {
            let (name, folder) = (number.to_string(), folder.path());
            store(
                folder,
                &name,
                JOULES.replace("8000-000000000001", &format!("8000-0000000000{number}")),
            );
            scope.spawn(move || export(folder, &[&name, "-o", "new/emissions.csv"]).unwrap());
        }
    });
    let table = fs::read_to_string(folder.path().join("new/emissions.csv")).unwrap();
    assert_eq!(
        (table.lines().count(), table.matches("timestamp").count()),
        (17, 1)
    );
    assert!(table.lines().all(|line| line.split(',').count() == 38));
}

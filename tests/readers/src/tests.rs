use std::panic::catch_unwind;

use super::*;

#[test]
fn every_seed_is_taken() {
    for reader in READERS {
        for seed in reader.seeds() {
            let outcome = reader.read(&fs::read(&seed).unwrap());
            assert!(outcome.is_ok(), "{seed:?}: {outcome:?}");
        }
    }
}

#[test]
fn no_damage_causes_a_panic() {
    const CASES: u64 = 60;
    for reader in READERS {
        let mut taken = 0;
        for seed in reader.seeds() {
            let sound = fs::read(&seed).unwrap();
            for case in 0..CASES {
                let (mut bytes, mut random) = (sound.clone(), fastrand::Rng::with_seed(case));
                (0..=case % 4).for_each(|_| damage(&mut bytes, &mut random));
                let outcome = catch_unwind(|| reader.read(&bytes).is_ok());
                let file = String::from_utf8_lossy(&bytes);
                taken += u64::from(outcome.unwrap_or_else(|_| panic!("{seed:?} as\n{file}")));
            }
        }
        assert!(taken > 0, "every damaged {} was refused", reader.name);
    }
}

#[test]
fn a_file_past_the_limit_is_refused_by_name_of_that_limit() {
    for reader in READERS {
        // It has no blocks on the disk.
        let huge = |path: &Path| fs::File::create(path)?.set_len(1 << 30);
        let refusal = reader.read_file(huge).unwrap_err().to_string();
        assert!(refusal.contains(" MiB"), "{}: {refusal}", reader.name);
    }
}

#[test]
fn a_run_that_is_cut_at_any_byte_after_its_header_opens() {
    let whole = fs::read(in_project("tests/released/0.1/every-record.jsonl")).unwrap();
    let header = whole.iter().position(|&byte| byte == b'\n').unwrap();
    let folder = tempfile::tempdir().unwrap();
    let (path, mut steps) = (folder.path().join("run"), 0);
    for length in (header..whole.len()).step_by(7) {
        fs::write(&path, &whole[..length]).unwrap();
        let summary = candle_meter_report::summarize(&path).unwrap();
        assert!(summary.finding("damaged-file").is_none(), "at {length}");
        assert!(summary.training.steps >= std::mem::replace(&mut steps, summary.training.steps));
    }
    assert!(steps > 0);
}

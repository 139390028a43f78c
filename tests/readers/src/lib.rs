//! Every reader of users' files, each with what the commands then do with its result.
//!
//! Whatever a file holds, none of that may panic, or print a character that drives a terminal.

mod damage;
mod uses;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

pub use damage::damage;

type Outcome = Result<(), Box<dyn Error>>;

/// One sort of file.
pub struct Reader {
    /// What the fuzzer calls it.
    pub name: &'static str,
    /// Files that it takes, from the project's root.
    seeds: &'static [&'static str],
    read: fn(&Path) -> Outcome,
}

macro_rules! readers {
    ($($name:ident: $($seed:literal),+;)*) => {
        /// All of them.
        pub const READERS: &[Reader] = &[$(
            Reader { name: stringify!($name), seeds: &[$($seed),+], read: uses::$name },
        )*];
    };
}

readers! {
    run: "sdk/cli/tests/cli/fixtures/round-joules.jsonl", "tests/released/0.1/every-record.jsonl",
        "tests/readers/seeds/advised-run.jsonl";
    model: "tests/readers/seeds/config.json", "tests/readers/seeds/layers.json";
    table: "tests/readers/seeds/steps.csv", "tests/readers/seeds/operators.csv",
        "tests/readers/seeds/convolutions.csv";
    gpus: "tests/readers/seeds/gpus.csv";
    predictor: "tests/released/0.1/predictor.json";
    prices: "tests/readers/seeds/prices.csv", "tests/readers/seeds/catalog.csv",
        "tests/readers/seeds/skus.json";
    jobs: "tests/readers/seeds/jobs.json";
    chain: "tests/readers/seeds/chain.csv";
    graph: "tests/readers/seeds/graph.json";
    plan: "tests/released/0.1/plan.json";
    intensities: "tests/readers/seeds/hourly.csv", "tests/readers/seeds/hourly-sheet.csv";
    emissions: "tests/readers/seeds/emissions.csv";
    codecarbon: "tests/readers/seeds/codecarbon.ini";
    baseline: "tests/released/0.1/baseline.json";
    rules: "tests/readers/seeds/rules.toml";
}

impl Reader {
    /// Files that it takes.
    pub fn seeds(&self) -> impl Iterator<Item = PathBuf> {
        self.seeds.iter().map(|seed| in_project(seed))
    }

    /// Reads a file of these bytes, and uses the result.
    pub fn read(&self, bytes: &[u8]) -> Outcome {
        self.read_file(|path| fs::write(path, bytes))
    }

    /// The same for the file that `make` makes.
    pub fn read_file(&self, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Outcome {
        let folder = tempfile::tempdir()?;
        // The one reader that goes by a file's name wants this one.
        let path = folder.path().join(".codecarbon.config");
        make(&path)?;
        (self.read)(&path)
    }
}

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

#[cfg(test)]
mod tests;

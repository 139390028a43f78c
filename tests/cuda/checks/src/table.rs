//! Runs checks and prints a line for each figure.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use candle_core::Device;
use candle_meter::{Detail, Meter, MeterBuilder};

pub(crate) struct Table {
    out: PathBuf,
    judging: bool,
    /// The checks to run, or none for all.
    selected: Vec<String>,
    check: &'static str,
    passed: u32,
    failed: u32,
    skipped: u32,
}

impl Table {
    pub(crate) fn new(out: PathBuf, judging: bool) -> Self {
        Self {
            out,
            judging,
            selected: Vec::new(),
            check: "",
            passed: 0,
            failed: 0,
            skipped: 0,
        }
    }

    pub(crate) fn select(&mut self, names: Vec<String>) {
        self.selected = names;
    }

    /// A check that ends in an error fails, and the others still run.
    pub(crate) fn check(
        &mut self,
        name: &'static str,
        check: impl FnOnce(&mut Self, &Device) -> Result<()>,
    ) {
        self.check = name;
        if !(self.selected.is_empty() || self.selected.iter().any(|selected| selected == name)) {
            self.skipped += 1;
            return self.line("skipped", "it was not asked for");
        }
        let outcome = Device::new_cuda(0)
            .map_err(Into::into)
            .and_then(|device| check(self, &device));
        if let Err(error) = outcome {
            self.failed += 1;
            self.line("ERROR", format_args!("{error:#}"));
        }
    }

    pub(crate) fn expect(&mut self, holds: bool, figure: impl Display) {
        let (count, verdict) = match (self.judging, holds) {
            (false, _) => (&mut self.skipped, "skipped"),
            (true, true) => (&mut self.passed, "ok"),
            (true, false) => (&mut self.failed, "FAILED"),
        };
        *count += 1;
        self.line(verdict, figure);
    }

    /// Expects every measured figure to be within `percent` of its truth, and shows the worst.
    pub(crate) fn expect_close(&mut self, what: &str, percent: f64, pairs: &[(Option<f64>, f64)]) {
        let error = |(measured, truth): &(Option<f64>, f64)| {
            measured.map_or(f64::INFINITY, |measured| {
                (100.0 * (measured / truth - 1.0)).abs()
            })
        };
        let worst = pairs
            .iter()
            .map(error)
            .max_by(f64::total_cmp)
            .unwrap_or(f64::NAN);
        self.expect(
            worst <= percent,
            format_args!("{what}: off by {worst:.4}%, at most {percent}%"),
        );
    }

    /// A figure that has no target.
    pub(crate) fn note(&self, figure: impl Display) {
        self.line("", figure);
    }

    /// A quiet meter with every step detailed, whose run is kept under the check's name.
    pub(crate) fn meter(&self, device: &Device) -> MeterBuilder {
        let meter = Meter::builder(self.check).dir(&self.out).device(device);
        meter.detail(Detail::All).quiet(true)
    }

    /// A folder beside the runs.
    pub(crate) fn folder(&self, name: &str) -> PathBuf {
        self.out.join(name)
    }

    /// Keeps raw figures beside the runs.
    pub(crate) fn save(&self, name: &str, text: &str) -> Result<()> {
        std::fs::create_dir_all(&self.out)?;
        Ok(std::fs::write(self.out.join(name), text)?)
    }

    pub(crate) fn close(self) -> ExitCode {
        println!(
            "{} passed, {} failed, {} skipped",
            self.passed, self.failed, self.skipped
        );
        ExitCode::from(u8::from(self.failed > 0))
    }

    fn line(&self, verdict: &str, figure: impl Display) {
        println!("{verdict:<8}{:<16}{figure}", self.check);
    }
}

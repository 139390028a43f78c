//! Detects problems in a run from its records, and reports them as findings.
//!
//! # Adding a finding
//!
//! 1. Add a variant to `FindingCode`, in `sdk/record/src/finding_code.rs`. If only a report on
//!    the stored run can find it, also exclude it in `FindingCode::live()` there.
//! 2. Write its detector in a new file in this folder: a struct that is given steps or sensor
//!    windows and returns an `Option<Finding>`. `throttling.rs` is a short example.
//! 3. In this file, add the detector to [`Diagnostics`] and call it in [`Diagnostics::add`]. If
//!    the finding is about the training and not the meter, also give it a line in `HEADLINES`.
//!
//! Then give it a row in `docs/findings.md`.
//!
//! The meter reports what [`Diagnostics`] returns. A finding that needs more than records, such as
//! `gradient-cut`, is raised where it is detected, with the same `Finding::new`. For a failure of
//! the meter itself, replace steps 2 and 3 by a variant of `Warning`, in
//! `sdk/meter/src/warning/mod.rs`.

mod growth;
mod loss;
mod out_of_memory;
mod throttling;
mod verdict;
mod waiting;

use candle_meter_record::{Finding, FindingCode, Record};

use self::growth::GrowthDetector;
pub(crate) use self::out_of_memory::out_of_memory;
use self::throttling::ThrottlingDetector;
use self::waiting::WaitDetector;
use crate::Summary;

/// The headline of each problem with the training itself, the most serious first.
#[rustfmt::skip]
const HEADLINES: &[(FindingCode, &str)] = &[
    (FindingCode::OutOfMemory, "Memory ran out"),
    (FindingCode::NonFiniteGradient, "A gradient or an update is not finite"),
    (FindingCode::NonFiniteLoss, "The loss is not finite"),
    (FindingCode::NotTraining, "Weights that should train do not"),
    (FindingCode::GradientCut, "Part of the model does not train"),
    (FindingCode::NoGradient, "An optimizer has nothing to train"),
    (FindingCode::WrongGradient, "candle computes a wrong gradient"),
    (FindingCode::Diverging, "The loss diverges"),
    (FindingCode::GraphGrowth, "Memory grows with every step"),
    (FindingCode::OverCap, "The step does not fit its cap"),
    (FindingCode::CachedGraphs, "Stored results keep their graphs"),
    (FindingCode::UnusedGraph, "An unused graph sets the peak of memory"),
    (FindingCode::MemoryOutsideTraining, "Memory peaks outside training"),
    (FindingCode::DebugBuild, "candle is not optimised"),
    (FindingCode::InputBound, "Training waits for data"),
    (FindingCode::LaunchBound, "The GPU waits for the host"),
    (FindingCode::Throttled, "The GPU is throttled"),
    (FindingCode::Slowdown, "Steps have become slower"),
    (FindingCode::UnmeteredBackward, "The backward pass is not timed"),
    (FindingCode::Straggler, "One rank holds the others up"),
];

/// Runs every detector over a run's records, in bounded memory. A finding is returned again for as
/// long as its cause lasts.
#[derive(Default)]
pub struct Diagnostics {
    training_steps: u64,
    waiting: WaitDetector,
    throttling: ThrottlingDetector,
    host_memory: GrowthDetector,
    gpu_memory: GrowthDetector,
}

impl Diagnostics {
    /// Takes the run's next record, and returns the findings that it leads to.
    pub fn add(&mut self, record: &Record) -> Vec<Finding> {
        let mut found = Vec::new();
        match record {
            Record::Run(run) => self.waiting.is_on_cuda = run.device.starts_with("cuda"),
            Record::Step(step) => {
                self.training_steps += u64::from(step.training && !step.warmup);
                found.extend(loss::non_finite(step));
                found.extend(self.waiting.add_step(step));
            }
            Record::Window(window) => {
                self.waiting.add_window(window);
                found.extend(self.throttling.add(window));
                if let Some(bytes) = growth::gpu_memory_bytes(window) {
                    found.extend(self.gpu_memory.add("GPU", self.training_steps, bytes));
                }
            }
            Record::End(_) => {
                found.extend(self.waiting.end());
                found.extend(self.throttling.end());
            }
            _ => {}
        }
        found
    }

    /// Takes a reading of the process's resident memory, made after the records so far.
    pub fn add_resident_memory(&mut self, bytes: u64) -> Option<Finding> {
        self.host_memory.add("process", self.training_steps, bytes)
    }
}

/// The headline of a problem with the training. A finding about the meter's own figures has none.
pub fn headline(code: &str) -> Option<&'static str> {
    let found = HEADLINES.iter().find(|(known, _)| known.as_ref() == code);
    found.map(|&(_, headline)| headline)
}

/// One line that names the most serious problem or, if there is none, where the time goes.
pub fn verdict(summary: &Summary) -> String {
    let worst = HEADLINES
        .iter()
        .find(|(code, _)| summary.finding(code).is_some());
    match worst {
        Some(&(code, headline)) => verdict::with_problem(summary, code, headline),
        None => verdict::without_problem(summary),
    }
}

#[cfg(test)]
mod tests;

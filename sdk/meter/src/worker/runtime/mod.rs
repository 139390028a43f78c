//! Sums up the kernel's work for training and for evaluation, and records that with the other causes
//! of a run's speed.

mod costs;

use std::sync::OnceLock;
use std::time::Duration;

use candle_meter_analysis::CPU;
use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{ParallelCosts, Record, Runtime, Step};

use super::output::Output;
use crate::capture::Trace;
use crate::usage;

/// The record is written after so many steps, and again whenever they have doubled.
const FIRST_RECORD_STEPS: u64 = 16;
/// The kernel adds up other threads' CPU time only every few milliseconds.
const SHORTEST_SPAN: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct RuntimeRecorder {
    runtime: Runtime,
    /// When the warm-up had ended, and the process's CPU time then.
    start: Option<(Instant, Duration)>,
}

impl RuntimeRecorder {
    /// Returns whether a record is due.
    pub(super) fn add_training(&mut self, trace: &Trace, step: &Step) -> bool {
        self.runtime.is_off_main_thread |= trace.is_off_main_thread;
        let mut stepped = trace.coverage.iter().flat_map(|coverage| &coverage.stepped);
        self.runtime.has_adamw |= stepped.any(|params| params.is_adamw);
        if step.warmup {
            return false;
        }
        if self.start.is_none() {
            self.start = usage::process_time().map(|time| (clock::now(), time));
        }
        let totals = &mut self.runtime.training;
        totals.add(step.host.unwrap_or(step.parts).total(), trace.usage);
        totals.steps >= FIRST_RECORD_STEPS && totals.steps.is_power_of_two()
    }

    /// For a trace with no backward pass. Only some are observed, so one graph speaks for the later ones.
    pub(super) fn add_evaluation(&mut self, trace: &Trace) {
        let largest = &mut self.runtime.evaluation_graph_bytes;
        let observed = trace.observed.as_ref().map(|uses| uses.largest_bytes);
        *largest = observed.unwrap_or(0).max(*largest);
        if observed.is_some() || (*largest > 0 && trace.is_step() && !trace.has_detail()) {
            self.runtime
                .evaluation
                .add(trace.own_time().into(), trace.usage);
        }
    }

    /// `has_ended` allows the measurement of threads, which takes some milliseconds of all cores.
    pub(super) fn record(&mut self, frozen: Vec<(u32, u32)>, has_ended: bool, output: &mut Output) {
        let (run, runtime) = (output.run(), &mut self.runtime);
        if runtime.training.steps == 0 {
            return;
        }
        if let Some(((start, before), now)) = self.start.zip(usage::process_time()) {
            let (used, passed) = (now.saturating_sub(before), clock::since(start));
            runtime.busy_cpus = (passed > SHORTEST_SPAN).then(|| used.div_duration_f64(passed));
        }
        if run.device == CPU {
            runtime.costs = costs::serial();
            if has_ended && run.host.threads > 1 {
                static ONCE: OnceLock<Option<ParallelCosts>> = OnceLock::new();
                runtime.costs.parallel = *ONCE.get_or_init(|| costs::parallel(runtime.costs));
            }
        }
        runtime.frozen = frozen;
        runtime.allows_tf32 =
            run.device.starts_with("cuda") && candle_core::cuda::gemm_reduced_precision_f32();
        output.record(&Record::Runtime(runtime.clone().into()));
    }
}

//! What a run's records show to be wrong with it.

mod codes;
mod growth;
mod throttling;
mod waiting;

use candle_meter_record::{Finding, FindingCode, Number, Record, Step};

pub use self::codes::{headline, verdict};
use self::growth::Growth;
use self::throttling::Throttling;
use self::waiting::Waiting;

/// Watches a run in bounded memory. It gives a finding again for as long as it holds.
#[derive(Default)]
pub struct Diagnostics {
    training_steps: u64,
    waiting: Waiting,
    throttling: Throttling,
    host_memory: Growth,
    gpu_memory: Growth,
}

impl Diagnostics {
    /// Takes the run's next record.
    pub fn take(&mut self, record: &Record) -> Vec<Finding> {
        let found = match record {
            Record::Step(step) => {
                self.training_steps += u64::from(step.training && !step.warmup);
                [non_finite_loss(step), self.waiting.add_step(step)]
            }
            Record::Window(window) => {
                self.waiting.add_window(window);
                let gpus = window.readings.iter().flatten();
                let own =
                    gpus.filter_map(|it| it.gpu.as_ref().filter(|it| it.shared != Some(true)));
                let used = own.filter_map(|gpu| gpu.memory_used_bytes);
                let growth = (used.reduce(u64::saturating_add))
                    .and_then(|bytes| self.gpu_memory.add("GPU", self.training_steps, bytes));
                [self.throttling.add(window), growth]
            }
            Record::Run(run) => {
                self.waiting.is_on_cuda = run.device.starts_with("cuda");
                [None, None]
            }
            Record::End(_) => [self.waiting.end(), self.throttling.end()],
            _ => [None, None],
        };
        found.into_iter().flatten().collect()
    }

    /// Takes the process's resident memory, as it is after the records so far.
    pub fn weigh(&mut self, bytes: u64) -> Option<Finding> {
        self.host_memory.add("process", self.training_steps, bytes)
    }
}

fn non_finite_loss(step: &Step) -> Option<Finding> {
    let Number(loss) = step.values.loss.filter(|loss| !loss.0.is_finite())?;
    let Step { index, phase, .. } = step;
    let message = format!(
        "The loss was first {loss} at step {index}, in `{phase}`. An update from such a loss ruins \
         the weights, so go back to a checkpoint from before it. Then lower the learning rate, or \
         look for a log of 0, a row that is wholly masked, or an overflow in f16."
    );
    Some(Finding::new(FindingCode::NonFiniteLoss, message).since(*index))
}

#[cfg(test)]
mod tests;

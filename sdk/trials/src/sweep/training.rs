//! What a trial's model learnt. It is read from the trial's run each time, so a finished sweep can be ranked by
//! something else without running again.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use candle_meter_analysis::{Summarizer, VisitMeans, headline, recorded_values, value_name};
use candle_meter_record::{FindingCode, LOSS, Nanos, Number, Record, RecordSink};
use candle_meter_report::{StoredRank, StoredRun};

/// The findings of a run whose training is worth nothing, however little energy it took.
const FAILURES: [FindingCode; 4] = [
    FindingCode::NonFiniteLoss,
    FindingCode::NonFiniteGradient,
    FindingCode::Diverging,
    FindingCode::NotTraining,
];
/// The training loss is a mean over so many steps, so that one easy batch does not reach a target.
const LOSS_WINDOW: usize = 10;

#[derive(Clone, Debug, Default)]
pub(super) struct Training {
    /// The last of the loss and of each other recorded value.
    pub(super) values: BTreeMap<String, f64>,
    pub(super) learning_rate: Option<f64>,
    /// The headline of the finding that says how it failed.
    pub(super) failure: Option<&'static str>,
    /// The seconds and the joules from its first step until it reached the target loss.
    pub(super) to_target: Option<[f64; 2]>,
}

impl Training {
    /// It is empty if the run has been deleted.
    pub(super) fn read(runs: &Path, target_loss: Option<f64>) -> Self {
        let Ok(run) = StoredRun::open(runs) else {
            return Self::default();
        };
        let summary = run.summary();
        let last = recorded_values(&summary)
            .into_iter()
            .filter_map(|(name, series)| Some((name, series.last?)));
        let values: BTreeMap<_, _> = last.collect();
        let target = main_loss(values.keys().map(String::as_str)).zip(target_loss);
        let to_target = target.and_then(|(name, loss)| {
            let [start_s, end_s] = time_to(run.first(), name, loss)?.map(Nanos::as_secs);
            // The ranks of a job may share sensors, so its energy is taken to grow as the first rank's does.
            let of_job = summary.energy.total_j? / run.first().summary.energy.total_j?;
            let [start_j, end_j] = energy_until(run.first(), [start_s, end_s])?;
            Some([end_s - start_s, of_job * (end_j - start_j)])
        });
        Self {
            to_target,
            values,
            learning_rate: summary.training.peak_learning_rate,
            failure: FAILURES
                .iter()
                .find_map(|code| headline(&summary.finding(code)?.code)),
        }
    }
}

/// When the first step began, and when the loss of this `name` first was at most `target`.
fn time_to(rank: &StoredRank, name: &str, target: f64) -> Option<[Nanos; 2]> {
    let (mut start, mut end) = (None, None);
    let (mut recent, mut visit) = (VecDeque::new(), VisitMeans::default());
    let window = LOSS_WINDOW.min(rank.summary.training.steps as usize);
    let mut read = |record: &Record| match record {
        Record::Step(step) if step.training => {
            start.get_or_insert(step.extent().start_ns);
            if let Some(Number(loss)) = step.values.loss.filter(|_| name == LOSS) {
                recent.push_front(loss);
                recent.truncate(window);
                if recent.len() == window && recent.iter().sum::<f64>() <= window as f64 * target {
                    end.get_or_insert(step.extent().end_ns);
                }
            }
        }
        Record::Step(step) if name != LOSS && value_name(&step.phase, LOSS) == name => {
            visit.add(&step.values)
        }
        Record::Phase(phase) if value_name(&phase.path, LOSS) == name => {
            let is_reached = std::mem::take(&mut visit)
                .each()
                .any(|(name, mean)| name == LOSS && mean <= target);
            end = end.or((is_reached && start.is_some()).then(|| phase.interval().end_ns));
        }
        _ => {}
    };
    rank.replay(&mut read).ok()?;
    Some([start?, end?])
}

/// The run's energy up to each of these times. Within one window of readings, the power is taken as steady.
fn energy_until(rank: &StoredRank, times_s: [f64; 2]) -> Option<[f64; 2]> {
    let (mut summarizer, mut before_j, mut joules) = (Summarizer::default(), 0.0, [0.0; 2]);
    let mut read = |record: &Record| {
        summarizer.record(record);
        if let Record::Window(window) = record {
            let after_j = summarizer.progress().energy_j.unwrap_or(0.0);
            let (start_s, duration_s) = (
                window.start_ns.as_secs(),
                window.duration().as_secs().max(f64::MIN_POSITIVE),
            );
            for (joules, time_s) in joules.iter_mut().zip(times_s) {
                *joules += (after_j - before_j) * ((time_s - start_s) / duration_s).clamp(0.0, 1.0);
            }
            before_j = after_j;
        }
    };
    rank.replay(&mut read).ok()?;
    Some(joules)
}

/// The loss of a phase that validates, or else that of training.
pub(super) fn main_loss<'a>(names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let losses = names.filter(|name| name.rsplit('/').next() == Some(LOSS));
    losses.min_by_key(|name| (*name == LOSS, !name.to_lowercase().contains("val"), *name))
}

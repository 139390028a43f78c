//! One run's row, which is also its JSON.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_meter_analysis::{Quantiles, RankSummary, Series, Summary, headline, recorded_values};
use candle_meter_record::{Basis, FindingCode, LOSS};
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::history::History;
use crate::main_steps::with_main_steps;
use crate::settings::{Settings, settings};
use crate::state::State;
use crate::stored_run::StoredRun;

/// The points of each curve that a row keeps.
const CURVE_POINTS: usize = 200;

/// One word for a run.
#[derive(
    Clone, Copy, Default, Serialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub(super) enum Status {
    Ok,
    Problem,
    #[default]
    Damaged,
    Running,
    Ended,
    Died,
    Silent,
}

/// The main figures of one run.
#[derive(Default, Serialize)]
pub struct Row {
    pub(crate) run: String,
    /// Its folder, or its file.
    #[serde(serialize_with = "as_text")]
    pub path: PathBuf,
    pub(super) name: Option<String>,
    pub(super) started: Option<Timestamp>,
    pub(super) status: Status,
    pub(super) verdict: String,
    pub(super) tags: BTreeMap<String, String>,
    pub(super) settings: Settings,
    pub(super) steps: Option<u64>,
    pub(super) duration_s: Option<f64>,
    pub(super) step_ms: Quantiles,
    pub(super) loss: Series,
    pub(super) values: BTreeMap<String, Series>,
    pub(super) samples_per_s: Option<f64>,
    pub(super) tokens_per_s: Option<f64>,
    pub(super) energy_j: Option<f64>,
    pub(super) energy_basis: Option<Basis>,
    pub(super) kg_co2e: Option<f64>,
    pub(super) cost_usd: Option<f64>,
    /// What is wrong with it, if anything.
    #[serde(skip)]
    pub(crate) trouble: Option<String>,
    #[serde(skip)]
    pub(crate) curves: History,
}

impl Row {
    pub(super) fn read(path: &Path) -> Self {
        StoredRun::open(path).map_or_else(
            |error| Self {
                run: path
                    .file_name()
                    .unwrap_or(path.as_os_str())
                    .display()
                    .to_string(),
                path: path.to_owned(),
                status: Status::Damaged,
                verdict: error.to_string(),
                trouble: Some(error.to_string()),
                ..Self::default()
            },
            |run| Self::of(&run),
        )
    }

    pub(super) fn of(run: &StoredRun) -> Self {
        let whole = run.summary();
        let (status, trouble) = status(&whole, run.state());
        let mut values: BTreeMap<_, _> = recorded_values(&whole).into_iter().collect();
        let (summary, _) = with_main_steps(whole);
        let (steps, ranks) = (&summary.training, &summary.job.ranks);
        let of_job = |own: Option<f64>, rate: fn(&RankSummary) -> Option<f64>| match ranks.len() {
            ..=1 => own,
            _ => ranks.iter().map(rate).sum(),
        };
        Self {
            run: run.id(),
            path: run.path().to_owned(),
            started: Some(run.started()),
            status,
            trouble,
            settings: settings(&summary),
            steps: Some(steps.steps),
            duration_s: Some(summary.duration_s),
            step_ms: steps.step_ms,
            loss: values.remove(LOSS).unwrap_or_default(),
            values,
            samples_per_s: of_job(steps.samples_per_s, |rank| rank.samples_per_s),
            tokens_per_s: of_job(steps.tokens_per_s, |rank| rank.tokens_per_s),
            energy_j: summary.energy.total_j,
            energy_basis: summary.energy.total_j.and(summary.energy.basis),
            kg_co2e: summary.emissions.kg_co2e,
            cost_usd: summary.cost.and_then(|cost| cost.total_usd),
            curves: run.first().history.overview(CURVE_POINTS),
            name: Some(summary.name),
            verdict: summary.verdict,
            tags: summary.tags,
        }
    }
}

/// A run's status, and what is wrong with it.
fn status(summary: &Summary, state: State) -> (Status, Option<String>) {
    let has_problem = summary
        .findings
        .iter()
        .any(|finding| headline(&finding.code).is_some());
    let problem = has_problem.then(|| summary.verdict.clone());
    let damage = summary.finding(FindingCode::DamagedFile);
    match (state, problem, damage) {
        (_, _, Some(damage)) => (Status::Damaged, Some(damage.message.clone())),
        (State::Died, problem, _) => (Status::Died, problem.or(Some(state.explanation()))),
        (State::Silent(_), problem, _) => (Status::Silent, problem.or(Some(state.explanation()))),
        (_, Some(problem), _) => (Status::Problem, Some(problem)),
        (State::Finished, ..) => (Status::Ok, None),
        (State::Running, ..) => (Status::Running, None),
        (State::Ended, ..) => (Status::Ended, None),
    }
}

fn as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

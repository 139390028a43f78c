//! A model that has run: at another shape, or on another device.

use candle_meter_analysis::forecast::{NINE_IN_TEN, Profile, Shape, Sizes};
use candle_meter_analysis::least_squares::add_scaled;
use candle_meter_analysis::{DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};
use candle_meter_input::{Error, require};
use candle_meter_record::Estimate;

use super::{Draft, PredictionRequest, Target};
use crate::lower::{operators_of, update};
use crate::timer::{Shares, Timer, launch_share, step_point};
use crate::{Framework, Optimizer, Timers, Workload};

/// How much one run's pace may differ from the next, as a part of it.
pub(crate) const RUN_TO_RUN: f64 = 0.07;
/// The same for each factor of e by which a shape lies outside those that were seen.
const DOUBT_PER_DISTANCE: f64 = 0.08;
/// The spread of a measured time that is moved to another card, in the log.
const OTHER_CARD_SPREAD: f64 = 0.4;

pub(super) fn usual_shape(profile: &Profile) -> Shape {
    let Shape { batch, seq } = Shape::mean(&profile.usual.sizes);
    Shape {
        batch: batch.round().max(1.0),
        seq: seq.round().max(1.0),
    }
}

pub(super) fn describe(profile: &Profile) -> String {
    let (identity, steps) = (&profile.identity, profile.steps_seen);
    let device = identity.processor.as_ref().unwrap_or(&identity.device);
    let runs = match profile.runs.len() {
        1 => "one run".to_owned(),
        count => format!("{count} runs"),
    };
    format!(
        "{steps} detailed steps in {runs} of {:?} on {device}",
        identity.name
    )
}

pub(super) fn draft(
    question: &PredictionRequest,
    latest: &Profile,
    target: &Target,
    timers: &mut Timers<'_>,
) -> Result<Draft, Error> {
    require!(
        question.framework() == Framework::Candle,
        "a run is candle's: give --model to predict for PyTorch"
    );
    let on_target = question.run_on(target, timers);
    let profile = on_target.unwrap_or(latest);
    let usual = usual_shape(profile);
    require!(
        question.seq.is_none() || usual.seq > 1.0,
        "the run shows no sequence, so --seq has no meaning for it: give its steps `tokens`"
    );
    let workload = question.workload(usual.batch, usual.seq, profile.dtype)?;
    let sizes = match (question.batch, question.seq) {
        (None, None) => profile.usual.sizes,
        _ => Shape {
            batch: workload.batch,
            seq: workload.seq,
        }
        .sizes(),
    };

    // Of steps that overlap, each adds only a part of its time to the run.
    let concurrency = profile.usual.concurrency.unwrap_or(1.0).max(1.0);
    let pace = profile.usual.pace / concurrency;
    let mut times: Vec<_> = profile
        .rows
        .iter()
        .map(|row| row.seconds(&sizes).map(|seconds| 1e3 * seconds * pace))
        .collect();
    let distance = profile.range.map_or(0.0, |range| range.distance(&sizes));
    let mut spread = NINE_IN_TEN
        * profile
            .usual
            .drift
            .max(RUN_TO_RUN)
            .hypot(DOUBT_PER_DISTANCE * distance);
    let (mut basis, mut extrapolations) = (vec![describe(profile)], Vec::new());
    if concurrency >= 1.05 {
        basis.push(format!(
            "{concurrency:.1} steps at once, as in that run: each time is what a step adds to the run"
        ));
    }
    if distance > 0.01 {
        extrapolations.push(format!(
            "this shape is {:.1} times beyond those of the runs",
            distance.exp()
        ));
    }
    let mut whole = Shares::default();
    if on_target.is_none() {
        let source = timers
            .predictor()
            .card(&profile.identity.device)
            .ok()
            .filter(|device| !device.is_cpu() && device.has_rate_for(profile.dtype));
        let as_run = Workload {
            dtype: profile.dtype,
            ..workload
        };
        let there = source
            .map(|device| {
                modelled(
                    profile,
                    &sizes,
                    &as_run,
                    timers.get(&device, Framework::Candle)?,
                    &mut Shares::default(),
                )
            })
            .transpose()?;
        let device = target.spec_sheet(timers)?;
        device.check(workload.dtype)?;
        let timer = timers.get(&device, Framework::Candle)?;
        let here = modelled(profile, &sizes, &workload, timer, &mut whole)?;
        let there = there.filter(|_| !device.is_cpu());
        let alone = timer.step(&step_point([1.0, 0.0, 0.0, 0.0], 1.0, &workload));
        spread = spread.hypot(if there.is_some() {
            OTHER_CARD_SPREAD
        } else {
            (alone.high / alone.value).ln().max(OTHER_CARD_SPREAD)
        });
        for (index, (row, times)) in profile.rows.iter().zip(&mut times).enumerate() {
            *times = match (&there, &*row.path) {
                (_, DATA_PATH) | (Some(_), OTHER_PATH) => *times,
                // What the model gets wrong on one card it is taken to get wrong on the other.
                (Some(there), _) => [0, 1].map(|way| {
                    times[way]
                        * Some(here[index][way] / there[index][way])
                            .filter(|ratio| ratio.is_finite())
                            .unwrap_or(1.0)
                }),
                (None, _) => here[index],
            };
        }
        basis.extend(timer.basis());
        extrapolations.push(format!(
            "no run was on {} in {}, so each layer is modelled from its graph",
            target.name, workload.dtype
        ));
        extrapolations.extend(timer.extrapolations());
    }

    let works: Vec<_> = profile.rows.iter().map(|row| row.work_at(&sizes)).collect();
    let narrowing = workload.dtype.bytes() / profile.dtype.bytes();
    let mut rows: Vec<_> = profile
        .rows
        .iter()
        .zip(times)
        .map(|(row, ms)| (row.path.clone(), row.kind.clone(), 1.0, ms))
        .collect();
    for (path, _, _, [forward, backward]) in &mut rows {
        *backward *= f64::from(workload.trains());
        *forward *= f64::from(path != OPTIMIZER_PATH || workload.optimizer != Optimizer::None);
    }
    let habits = profile.usual.habits.iter().filter(|_| workload.trains());
    let step_ms: f64 = rows.iter().flat_map(|row| row.3).sum();
    // Validation is taken to keep its share of the run on another device.
    let speed = match on_target {
        Some(_) => 1.0,
        None => step_ms / (1e3 * profile.seconds(&sizes).unwrap_or(f64::INFINITY)),
    };
    Ok(Draft {
        model: profile.identity.name.clone(),
        workload,
        parameters: profile.parameters() as f64,
        rows,
        step_ms: Estimate::around(step_ms, spread),
        launch_share: launch_share(&whole),
        activation_bytes: narrowing
            * works
                .iter()
                .map(|work| work.bytes + work.pair_bytes)
                .sum::<f64>(),
        largest_bytes: narrowing
            * works
                .iter()
                .map(|work| 2.0 * (work.bytes + work.pair_bytes) / work.nodes.max(2.0))
                .fold(0.0, f64::max),
        pause_ms: speed
            * habits
                .map(|habit| 1e3 * habit.seconds / habit.every_steps.max(1.0))
                .sum::<f64>(),
        watts: on_target.and(profile.usual.watts),
        run_steps: profile.usual.total_steps,
        basis,
        extrapolations,
    })
}

/// Each row's milliseconds, from operators that come to about what its graph shows. Their
/// shares are added to `whole`.
fn modelled(
    profile: &Profile,
    sizes: &Sizes,
    workload: &Workload,
    timer: &mut Timer<'_>,
    whole: &mut Shares,
) -> Result<Vec<[f64; 2]>, Error> {
    // A layer with parameters mostly has a weight and a bias.
    let owners = profile.rows.iter().filter(|row| row.parameters > 0);
    let parameters: Vec<_> = owners
        .flat_map(|row| [(row.parameters as f64, 1.0), (1.0, 1.0)])
        .collect();
    let mut time = |operators| {
        let shares = timer.shares(&operators)?;
        add_scaled(whole, &shares, 1.0);
        Ok::<f64, Error>(shares.iter().sum())
    };
    let rows = profile.rows.iter().map(|row| match &*row.path {
        OPTIMIZER_PATH => Ok([time(update(&parameters, workload))?, 0.0]),
        _ => {
            let mut work = row.work_at(sizes);
            let narrowing = workload.dtype.bytes() / profile.dtype.bytes();
            (work.bytes, work.pair_bytes) = (narrowing * work.bytes, narrowing * work.pair_bytes);
            Ok([
                time(operators_of(&work, 0, workload.dtype))?,
                time(operators_of(&work, 1, workload.dtype))?,
            ])
        }
    });
    rows.collect()
}

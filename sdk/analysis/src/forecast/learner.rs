//! Predicts each training step, is scored on it, and only then learns from it.

use std::collections::VecDeque;

use candle_meter_record::{AggregatedDetail, Estimate, Finding, FindingCode, Layer, Score, Step};

use super::level::{Level, Tally};
use super::profile::{Identity, Profile, Usual};
use super::roster::Roster;
use super::shape::{Shape, Sizes, TOKENS};
use super::start::SlowStart;
use crate::least_squares::{add_scaled, dot};
use crate::{Device, Dtype, cell, spread};

/// The standard deviations that hold nine cases in ten.
pub const NINE_IN_TEN: f64 = 1.645;
/// A step's interval goes by so many errors before it,
const REMEMBERED_ERRORS: usize = 100;
/// and until there are enough, by this.
const FIRST_SPREAD: f64 = 0.4;
/// A step stalled if its log error is over both this and so many times the noise.
const LEAST_STALL: f64 = 0.4;
const STALL_NOISES: f64 = 4.0;
/// A shape this far outside those seen, in the log, says nothing about the pace.
const FAMILIAR: f64 = 0.1;
/// No change is looked for before so many steps.
const LEAST_SETTLED: f64 = 10.0;
/// What earlier runs count as, and what is left of this one after a change.
const INHERITED_STEPS: f64 = 20.0;
const STEPS_AFTER_A_CHANGE: f64 = 5.0;
/// The pace drifts at least this much, and this much until there are four stretches to compare.
const LEAST_DRIFT: f64 = 0.01;
const FIRST_DRIFT: f64 = 0.15;
/// A machine's speed also drifts more slowly than a short run can show. That doubt halves, as a
/// variance, over so many seconds.
const UNSEEN_DRIFT: f64 = 0.06;
const UNSEEN_DRIFT_S: f64 = 60.0;

/// What came of a step.
#[derive(Default)]
pub(super) struct Lesson {
    /// By how much it stalled.
    pub(super) stall_s: Option<f64>,
    pub(super) slowdown: Option<Finding>,
    /// Whether the pace now goes by other steps, so that the last forecast is out of date.
    pub(super) has_new_pace: bool,
}

pub(super) struct Learner {
    profile: Profile,
    roster: Roster,
    /// The sequence that the graph shows, over the one that the program counts.
    padding: f64,
    pace: Level,
    start: SlowStart,
    workload: Level,
    errors: VecDeque<f64>,
    pub(super) score: Score,
    was_stalled: bool,
    /// The last step that was taken for a stall. It may prove to have begun a slowdown.
    last_stall: Option<u64>,
    /// The sum over the steps since a stored run last gave folded detail.
    unfolded: Sizes,
    /// Each row's true and expected seconds, while a change may be under way.
    suspects: Vec<[f64; 2]>,
}

impl Learner {
    pub(super) fn new(identity: Identity, card: Option<Device>) -> Self {
        Self {
            profile: Profile::new(identity, card, Dtype::F32, 0),
            roster: Roster::default(),
            padding: 1.0,
            pace: Level::default(),
            start: SlowStart::default(),
            workload: Level::default(),
            errors: VecDeque::new(),
            score: Score::default(),
            was_stalled: false,
            last_stall: None,
            unfolded: Sizes::default(),
            suspects: Vec::new(),
        }
    }

    pub(super) fn declare(&mut self, layer: &Layer) {
        self.roster.declare(layer);
    }

    /// Takes a training step.
    pub(super) fn take(&mut self, step: &Step) -> Lesson {
        let seconds = step.parts.total().as_secs();
        let shape = Shape::of(
            step,
            self.mean_sizes().as_ref().map(Shape::mean),
            &mut self.padding,
        );
        let sizes = shape.sizes();
        if step.warmup || seconds <= 0.0 {
            // Its shape is all that is usual about it.
            self.profile.usual.sizes = sizes;
            return Lesson::default();
        }
        add_scaled(&mut self.unfolded, &sizes, 1.0);
        let settled_s = self.seconds(&sizes, self.pace.settled());
        let expected_s = settled_s.map_or(seconds, |settled_s| settled_s * self.pace.recent.exp());
        let surprise = (seconds / expected_s).ln();
        if settled_s.is_some() {
            self.be_scored(expected_s, seconds);
        }

        let is_familiar = self.pace.all().steps() >= 3.0
            && self
                .profile
                .range
                .is_none_or(|range| range.distance(&sizes) <= FAMILIAR);
        let is_stalled = is_familiar && surprise > LEAST_STALL.max(STALL_NOISES * self.pace.noise);
        // Several in a row are the start of a slowdown.
        if !std::mem::replace(&mut self.was_stalled, is_stalled) && is_stalled {
            self.last_stall = Some(step.index);
            return Lesson {
                stall_s: Some(seconds - expected_s),
                ..Lesson::default()
            };
        }

        let (tally, usual) = (Tally::of(sizes, seconds), self.workload.settled());
        let growth = (usual.steps() >= LEAST_SETTLED)
            .then(|| (sizes[TOKENS] * usual.steps() / usual.sizes[TOKENS]).ln());
        self.workload.observe(tally, growth.unwrap_or(0.0));

        let (before, is_watching) = (
            self.pace.settled(),
            is_familiar && self.pace.all().steps() >= LEAST_SETTLED,
        );
        let error = settled_s
            .filter(|_| is_watching)
            .map_or(0.0, |settled_s| (seconds / settled_s).ln());
        let change = self.pace.observe(tally, error);
        if !step.calls.is_empty() {
            self.study(step, shape, expected_s.clamp(seconds / 2.0, 2.0 * seconds));
        }
        let slowdown = change.and_then(|since| self.adapt(before, since, step.index));
        if change.is_some() {
            self.start.end();
        }
        let has_new_pace = self.leave_out_a_slow_start(tally) || change.is_some();
        if !self.pace.is_holding() {
            self.suspects.clear();
        }
        Lesson {
            stall_s: None,
            slowdown,
            has_new_pace,
        }
    }

    /// Takes the detail that a stored run has left out of its latest training steps.
    pub(super) fn take_folded(&mut self, folded: &AggregatedDetail) {
        let (mean, sums) = (folded.mean_step(), std::mem::take(&mut self.unfolded));
        let sizes = (sums[0] > 0.0).then(|| sums.map(|sum| sum / sums[0]));
        let seconds = mean.parts.total().as_secs();
        // The steps of several phases are folded at once, and the first has taken their sizes.
        if let Some(sizes) = sizes.or(self.mean_sizes()).filter(|_| seconds > 0.0) {
            let times = self.profile.times(&mean, &mut self.roster);
            self.profile
                .learn(folded.mean_steps(), sizes, &times, seconds);
        }
    }

    /// The mean of so many steps to come.
    pub(super) fn mean_step(&self, steps: f64) -> Option<Estimate> {
        let (all, workload) = (self.pace.all(), self.workload.all());
        let seconds = self.seconds(&self.mean_sizes()?, all)?;
        let variation = (all.steps() * all.squared_seconds / all.seconds.powi(2) - 1.0).max(0.0);
        let chance = variation * (1.0 / workload.steps().max(1.0) + 1.0 / steps.max(1.0));
        let unseen = UNSEEN_DRIFT.powi(2) / (1.0 + all.seconds / UNSEEN_DRIFT_S);
        Some(Estimate::around(
            seconds,
            NINE_IN_TEN * (self.drift().powi(2) + unseen + chance).sqrt(),
        ))
    }

    pub(super) fn into_profile(mut self, usual: Usual) -> Option<Profile> {
        let (sizes, all) = (self.mean_sizes()?, self.pace.all());
        let usual = Usual {
            sizes,
            pace: all.seconds / self.profile.seconds(&all.sizes)?,
            drift: self.drift(),
            ..usual
        };
        self.profile.usual = usual;
        Some(self.profile)
    }

    /// Learns from the `first` training step which model this is, and goes on from the earlier
    /// profile of it, if there is one.
    pub(super) fn recognise(&mut self, first: &Step, earlier: Vec<Profile>) -> &Usual {
        let dtypes = first
            .calls
            .iter()
            .filter_map(|call| call.graph.as_ref()?.dtype.parse().ok());
        let dtype = dtypes
            .min_by_key(|dtype: &Dtype| dtype.bytes() as u8)
            .unwrap_or(Dtype::F32);
        let card = self.profile.card.take();
        let fresh = Profile::new(
            self.profile.identity.clone(),
            card.clone(),
            dtype,
            self.roster.parameters(),
        );
        self.profile = earlier
            .into_iter()
            .rfind(|earlier| fresh.continues(earlier))
            .unwrap_or(fresh);
        self.profile.card = card.or(self.profile.card.take());
        self.profile.age(INHERITED_STEPS, |_| 1.0);
        self.roster.inherit(&self.profile.rows);
        &self.profile.usual
    }

    fn mean_sizes(&self) -> Option<Sizes> {
        let sums = [self.workload.all().sizes, self.profile.usual.sizes]
            .into_iter()
            .find(|sums| sums[0] > 0.0)?;
        Some(sums.map(|sum| sum / sums[0]))
    }

    /// For steps of these `sizes`, at the pace of those in `like`. With no detail to go by, time is
    /// taken to go with tokens.
    fn seconds(&self, sizes: &Sizes, like: Tally) -> Option<f64> {
        let seconds = match (
            self.profile.seconds(sizes),
            self.profile.seconds(&like.sizes),
        ) {
            (Some(seconds), Some(like_s)) => seconds * like.seconds / like_s,
            (Some(seconds), None) => seconds * self.profile.usual.pace,
            (None, _) => sizes[TOKENS] * like.seconds / like.sizes[TOKENS],
        };
        Some(seconds).filter(|seconds| seconds.is_normal())
    }

    /// How much the pace has differed between stretches of the run, as a part of it.
    fn drift(&self) -> f64 {
        let (blocks, all) = (self.pace.blocks(), self.pace.all());
        let errors: Vec<_> = blocks
            .iter()
            .filter_map(|block| Some((block.seconds / self.seconds(&block.sizes, all)?).ln()))
            .collect();
        match errors.len() {
            ..4 => FIRST_DRIFT,
            count => (dot(&errors, &errors) / (count - 1) as f64)
                .sqrt()
                .max(LEAST_DRIFT),
        }
    }

    fn be_scored(&mut self, expected_s: f64, seconds: f64) {
        let prediction = Estimate::around(
            expected_s,
            spread(self.errors.iter().copied()).unwrap_or(FIRST_SPREAD),
        );
        self.score.steps += 1;
        self.score.errors += (expected_s / seconds - 1.0).abs();
        self.score.covered += u64::from(prediction.covers(seconds));
        if self.errors.len() == REMEMBERED_ERRORS {
            self.errors.pop_front();
        }
        self.errors.push_back((seconds / expected_s).ln());
    }

    fn study(&mut self, step: &Step, shape: Shape, typical_s: f64) {
        self.profile.survey(step, shape, &mut self.roster);
        let (times, sizes) = (self.profile.times(step, &mut self.roster), shape.sizes());
        if self.pace.is_holding() {
            self.suspects.resize(times.len(), [0.0; 2]);
            for (([seconds, expected_s], row), time) in
                self.suspects.iter_mut().zip(&self.profile.rows).zip(&times)
            {
                *seconds += time.iter().sum::<f64>();
                *expected_s += row.seconds(&sizes).iter().sum::<f64>();
            }
        }
        if !self.pace.suspects_a_change() {
            self.profile.learn(1, sizes, &times, typical_s);
        }
    }

    /// Returns whether this step has shown where the slow start ended.
    fn leave_out_a_slow_start(&mut self, step: Tally) -> bool {
        let cost = |sizes: &Sizes| self.profile.seconds(sizes).unwrap_or(sizes[TOKENS]);
        let Some(steps) = self.start.observe(step, cost) else {
            return false;
        };
        self.pace.restart(&steps);
        let since = self.pace.all();
        if let Some(expected_s) = self.profile.seconds(&since.sizes) {
            let kept = since.steps().max(STEPS_AFTER_A_CHANGE);
            self.profile.age(kept, |_| since.seconds / expected_s);
        }
        true
    }

    /// Moves the profile to the pace of the steps `since` a change.
    fn adapt(&mut self, before: Tally, since: Tally, last_step: u64) -> Option<Finding> {
        let (factor, suspects) = (
            since.seconds / self.seconds(&since.sizes, before)?,
            std::mem::take(&mut self.suspects),
        );
        let of_row = |index: usize| {
            suspects
                .get(index)
                .map(|[seconds, expected_s]| seconds / expected_s)
                .filter(|factor| factor.is_finite())
        };
        self.profile.age(STEPS_AFTER_A_CHANGE, |index| {
            of_row(index).unwrap_or(factor)
        });
        if factor <= 1.0 {
            return None;
        }

        let losses = self
            .profile
            .rows
            .iter()
            .zip(&suspects)
            .map(|(row, [seconds, expected_s])| (&row.path, seconds - expected_s));
        let mut losses: Vec<_> = losses.collect();
        losses.sort_by(|a, b| b.1.total_cmp(&a.1));
        let lost_s: f64 = losses.iter().map(|(_, seconds)| seconds).sum();
        let worst: Vec<_> = losses
            .iter()
            .take(3)
            .take_while(|(_, seconds)| lost_s > 0.0 && *seconds >= lost_s / 5.0)
            .collect();
        let named: Vec<_> = worst
            .iter()
            .map(|(path, seconds)| format!("{} in `{path}`", cell::share(*seconds, lost_s)))
            .collect();
        let place = match &*named {
            [] => "No one layer stands out, so look for another program, or for a card that is hot"
                .to_owned(),
            named => format!(
                "Of the loss, {}, so look at what has changed there",
                named.join(", and ")
            ),
        };
        let from = (last_step + 1).saturating_sub(since.steps() as u64);
        let from = (self.last_stall.filter(|&stall| stall + 1 == from)).unwrap_or(from);
        let message = format!(
            "Since about step {from}, steps take {factor:.2} times as long as before. {place}. The \
             forecast now goes by that."
        );
        let layer = worst.first().map(|(path, _)| *path);
        Some(
            Finding::new(FindingCode::Slowdown, message)
                .in_layer(layer)
                .since(from),
        )
    }
}

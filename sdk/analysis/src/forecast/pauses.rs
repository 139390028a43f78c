//! Tracks pauses between training steps, such as validation and checkpoints, and predicts how much
//! time they will add.

use serde::{Deserialize, Serialize};

use crate::least_squares::add_scaled;

/// The cause given to a step that took far too long, as one that contains an unmarked checkpoint
/// does.
pub(super) const STALL: &str = "(stall)";
const MAX_CAUSES: usize = 16;
/// A pause that is overdue by this factor is not periodic.
const OVERDUE_FACTOR: f64 = 1.5;
/// A pause is assumed to have stopped once the run is this many times as long as at its last
/// occurrence. Of random stalls that have occurred twice, one in sixteen stays away that long.
const STOPPED_FACTOR: f64 = 4.0;

/// A pause that recurs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeriodicPause {
    cause: String,
    /// The number of steps from one occurrence to the next.
    pub every_steps: f64,
    /// The mean length of one occurrence.
    pub seconds: f64,
}

struct Cause {
    name: String,
    count: f64,
    seconds: f64,
    /// The number of steps done at its first occurrence.
    first: f64,
    /// The number of steps done at its latest occurrence.
    last: f64,
}

pub(super) struct Pauses {
    first_step: f64,
    causes: Vec<Cause>,
    /// The pauses of an earlier run, each used until it occurs in this run.
    inherited: Vec<PeriodicPause>,
}

impl Pauses {
    pub(super) fn new(first_step: u64, inherited: Vec<PeriodicPause>) -> Self {
        Self {
            first_step: first_step as f64,
            causes: Vec::new(),
            inherited,
        }
    }

    /// Adds a pause after `done` steps. Names that differ only in a number, such as `validation 3`,
    /// are one cause.
    pub(super) fn add(&mut self, name: &str, done: f64, seconds: f64) {
        let name = name.replace(|c: char| c.is_ascii_digit(), "");
        self.inherited.retain(|pause| pause.cause != name);
        let known = self.causes.iter().position(|cause| cause.name == name);
        match known.or((self.causes.len() == MAX_CAUSES).then_some(MAX_CAUSES - 1)) {
            Some(index) => {
                let cause = &mut self.causes[index];
                cause.count += 1.0;
                cause.seconds += seconds;
                cause.last = done;
            }
            None => self.causes.push(Cause {
                name,
                count: 1.0,
                seconds,
                first: done,
                last: done,
            }),
        }
    }

    /// The seconds of pauses between `done` steps and `total`: a low, an expected and a high
    /// estimate.
    pub(super) fn remaining_seconds(&self, done: f64, total: f64) -> [f64; 3] {
        let mut sums = [0.0; 3];
        for cause in &self.causes {
            let (every, is_on_time) = self.period(cause, done);
            let count = match is_on_time {
                true => ((total - cause.last) / every).floor(),
                false => (total - done) / every,
            };
            let seconds = count.max(0.0) * cause.seconds / cause.count;
            let is_regular = is_on_time && cause.name != STALL;
            let uncertainty = if is_regular { 0.5 } else { 1.5 } / cause.count.sqrt();
            let shares = match self.as_periodic(cause, done) {
                Some(_) if cause.count > 1.0 => {
                    [(1.0 - uncertainty).max(0.0), 1.0, 1.0 + uncertainty]
                }
                Some(_) => [0.0, 1.0, 1.0 + uncertainty],
                None => [0.0, 0.0, 1.0],
            };
            add_scaled(&mut sums, &shares, seconds);
        }
        for pause in self.inherited(done) {
            let (every_steps, seconds) = (pause.every_steps, pause.seconds);
            let count = (total / every_steps).floor() - ((done - 1.0) / every_steps).floor();
            add_scaled(&mut sums, &[0.0, 1.0, 1.5], count.max(0.0) * seconds);
        }
        sums
    }

    pub(super) fn periodic(&self, done: f64) -> Vec<PeriodicPause> {
        let causes = self.causes.iter();
        let own = causes.filter_map(|cause| self.as_periodic(cause, done));
        own.chain(self.inherited(done).cloned()).collect()
    }

    fn inherited(&self, done: f64) -> impl Iterator<Item = &PeriodicPause> {
        let may_recur = move |pause: &&PeriodicPause| {
            pause.every_steps >= 1.0 && done - self.first_step <= OVERDUE_FACTOR * pause.every_steps
        };
        self.inherited.iter().filter(may_recur)
    }

    /// The cause as a periodic pause, if it is one. A phase that has occurred once is expected
    /// again until it is overdue, but a stall must occur twice.
    fn as_periodic(&self, cause: &Cause, done: f64) -> Option<PeriodicPause> {
        let (every_steps, is_on_time) = self.period(cause, done);
        let recurs = cause.count > 1.0 || (is_on_time && cause.name != STALL);
        let has_stopped = done - self.first_step > STOPPED_FACTOR * (cause.last - self.first_step);
        (recurs && !has_stopped).then(|| PeriodicPause {
            cause: cause.name.clone(),
            every_steps,
            seconds: cause.seconds / cause.count,
        })
    }

    /// The number of steps between occurrences, and whether the next one is still on time.
    fn period(&self, cause: &Cause, done: f64) -> (f64, bool) {
        let since_the_start = (cause.last - self.first_step) / cause.count;
        let between = (cause.last - cause.first) / (cause.count - 1.0);
        let every = match cause.count > 1.0 {
            // Two stalls may come close together by chance.
            true if cause.name == STALL => between.max(since_the_start),
            true => between,
            false => since_the_start,
        };
        let is_on_time = done - cause.last <= OVERDUE_FACTOR * every;
        let every = if is_on_time {
            every
        } else {
            (done - self.first_step) / cause.count
        };
        (every.max(1.0), is_on_time)
    }
}

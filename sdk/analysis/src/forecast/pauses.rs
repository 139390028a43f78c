//! Time between training steps, such as validation and checkpoints, and how often it comes back.

use serde::{Deserialize, Serialize};

/// The cause of a step that took far too long, as one with an unmarked checkpoint in it does.
pub(super) const STALL: &str = "(stall)";
const MAX_CAUSES: usize = 16;
/// A pause that is overdue by this factor has no rhythm.
const OVERDUE: f64 = 1.5;
/// A pause belonged to the start, once the run is this many times as long as when it last came. Of
/// stalls that come at random and have come twice, one in sixteen stays away so long.
const OUTLIVED: f64 = 4.0;

/// A pause that comes back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeriodicPause {
    cause: String,
    pub every_steps: f64,
    pub seconds: f64,
}

struct Cause {
    name: String,
    count: f64,
    seconds: f64,
    /// The steps that were done at its first time and its last.
    first: f64,
    last: f64,
}

pub(super) struct Pauses {
    first_step: f64,
    causes: Vec<Cause>,
    /// An earlier run's, until this run shows its own.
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

    /// Names that differ in a number, as `validation 3` does, are one cause.
    pub(super) fn add(&mut self, name: &str, done: f64, seconds: f64) {
        let name = name.replace(|c: char| c.is_ascii_digit(), "");
        self.inherited.retain(|habit| habit.cause != name);
        let known = self.causes.iter().position(|cause| cause.name == name);
        match known.or((self.causes.len() == MAX_CAUSES).then_some(MAX_CAUSES - 1)) {
            Some(index) => {
                let cause = &mut self.causes[index];
                (cause.count, cause.seconds, cause.last) =
                    (cause.count + 1.0, cause.seconds + seconds, done);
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

    /// The seconds of pauses from `done` steps to `total`: the least, the likeliest and the most.
    pub(super) fn to_come(&self, done: f64, total: f64) -> [f64; 3] {
        let mut sums = [0.0; 3];
        for cause in &self.causes {
            let (every, is_on_time) = self.rhythm(cause, done);
            let count = match is_on_time {
                true => ((total - cause.last) / every).floor(),
                false => (total - done) / every,
            };
            let seconds = count.max(0.0) * cause.seconds / cause.count;
            let doubt = if is_on_time && cause.name != STALL {
                0.5
            } else {
                1.5
            } / cause.count.sqrt();
            let shares = match self.habit(cause, done) {
                Some(_) if cause.count > 1.0 => [(1.0 - doubt).max(0.0), 1.0, 1.0 + doubt],
                Some(_) => [0.0, 1.0, 1.0 + doubt],
                None => [0.0, 0.0, 1.0],
            };
            crate::least_squares::add_scaled(&mut sums, &shares, seconds);
        }
        for PeriodicPause {
            every_steps,
            seconds,
            ..
        } in self.inherited(done)
        {
            let count = (total / every_steps).floor() - ((done - 1.0) / every_steps).floor();
            crate::least_squares::add_scaled(&mut sums, &[0.0, 1.0, 1.5], count.max(0.0) * seconds);
        }
        sums
    }

    pub(super) fn habits(&self, done: f64) -> Vec<PeriodicPause> {
        self.causes
            .iter()
            .filter_map(|cause| self.habit(cause, done))
            .chain(self.inherited(done).cloned())
            .collect()
    }

    fn inherited(&self, done: f64) -> impl Iterator<Item = &PeriodicPause> {
        let may_come = move |habit: &&PeriodicPause| {
            habit.every_steps >= 1.0 && done - self.first_step <= OVERDUE * habit.every_steps
        };
        self.inherited.iter().filter(may_come)
    }

    /// A phase that has come once is taken to come again until it is overdue. A stall must come twice.
    fn habit(&self, cause: &Cause, done: f64) -> Option<PeriodicPause> {
        let (every_steps, is_on_time) = self.rhythm(cause, done);
        let recurs = cause.count > 1.0 || (is_on_time && cause.name != STALL);
        let has_stopped = done - self.first_step > OUTLIVED * (cause.last - self.first_step);
        (recurs && !has_stopped).then(|| PeriodicPause {
            cause: cause.name.clone(),
            every_steps,
            seconds: cause.seconds / cause.count,
        })
    }

    /// The steps from one to the next, and whether it keeps to that.
    fn rhythm(&self, cause: &Cause, done: f64) -> (f64, bool) {
        let since_the_start = (cause.last - self.first_step) / cause.count;
        let between = (cause.last - cause.first) / (cause.count - 1.0);
        let every = match cause.count > 1.0 {
            // Two stalls may come close together by chance.
            true if cause.name == STALL => between.max(since_the_start),
            true => between,
            false => since_the_start,
        };
        let is_on_time = done - cause.last <= OVERDUE * every;
        let every = if is_on_time {
            every
        } else {
            (done - self.first_step) / cause.count
        };
        (every.max(1.0), is_on_time)
    }
}

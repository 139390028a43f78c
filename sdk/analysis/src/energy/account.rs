use candle_meter_record::{Interval, Nanos};

use super::curve::{Curve, Draw};
use crate::coverage::Coverage;

/// Times on a device are placed on the host's clock to within this.
const SAME_STRETCH_WITHIN: Nanos = Nanos(1_000_000);
/// If the sensors fall silent, what waits for them is given up beyond this.
const MAX_WAITING: usize = 1 << 12;

/// The energy of a set of intervals, which may come before or after the readings that cover them.
#[derive(Clone, Default)]
pub(super) struct Account {
    pub(super) draw: Draw,
    /// The intervals' length, whether they were covered or not.
    time: Nanos,
    /// How much of that time belongs to the phases of other threads. `draw` leaves it out.
    seconds_of_others: f64,
    /// How many unbroken stretches they form.
    stretches: u64,
    last_stretch: Interval,
    coverage: Coverage,
    /// What the curve has yet to reach, each with the start of its stretch.
    waiting: Vec<(Interval, Nanos)>,
}

impl Account {
    pub(super) fn charge(&mut self, interval: Interval) {
        // Steps on two threads may overlap, and an instant's energy is there only once.
        let mut coverage = std::mem::take(&mut self.coverage);
        coverage.add(interval, |new| self.charge_new(new));
        self.coverage = coverage;
    }

    fn charge_new(&mut self, interval: Interval) {
        if self.stretches == 0 || interval.start_ns - self.last_stretch.end_ns > SAME_STRETCH_WITHIN
        {
            self.stretches += 1;
            self.last_stretch.start_ns = interval.start_ns;
        }
        self.last_stretch.start_ns = self.last_stretch.start_ns.min(interval.start_ns);
        self.last_stretch.end_ns = self.last_stretch.end_ns.max(interval.end_ns);
        self.time += interval.duration();

        let has_room = self.waiting.len() < MAX_WAITING;
        match self.waiting.last_mut() {
            Some((last, _)) if last.end_ns == interval.start_ns => last.end_ns = interval.end_ns,
            _ if has_room => {
                let waiting = &mut self.waiting;
                let place =
                    waiting.partition_point(|(known, _)| known.start_ns < interval.start_ns);
                waiting.insert(place, (interval, self.last_stretch.start_ns));
            }
            _ => {}
        }
    }

    /// Takes what `curve` covers by now, from sensors that are `lag` late.
    pub(super) fn settle(&mut self, curve: &Curve, lag: Nanos) {
        let reached = curve.end();
        if self
            .waiting
            .first()
            .is_none_or(|(first, _)| first.start_ns >= reached)
        {
            return;
        }
        self.waiting.retain_mut(|(interval, stretch_start)| {
            curve.read(*interval, *stretch_start + lag, &mut self.draw);
            interval.start_ns = interval.start_ns.max(reached);
            interval.start_ns < interval.end_ns
        });
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Several accounts as one. Their stretches are taken to be the same ones.
    pub(super) fn merge<'a>(accounts: impl Iterator<Item = &'a Self>) -> Self {
        accounts.fold(Self::default(), |mut sum, account| {
            sum.draw.add(&account.draw);
            sum.time += account.time;
            sum.stretches = sum.stretches.max(account.stretches);
            sum
        })
    }

    /// Leaves out the energy of so many seconds in each span, unless the clocks' error explains them.
    pub(super) fn leave_out(&mut self, spans: &[(Interval, f64)], curve: &Curve) {
        let all_seconds: f64 = spans.iter().map(|(_, seconds)| seconds).sum();
        if all_seconds < SAME_STRETCH_WITHIN.as_secs() {
            return;
        }
        for &(span, seconds) in spans {
            let mut whole = Draw::default();
            curve.read(span, span.end_ns, &mut whole);
            (self.draw).add_part(&whole, -seconds / span.duration().as_secs());
        }
        self.seconds_of_others += all_seconds;
    }

    /// The time whose energy is this account's.
    pub(super) fn own_seconds(&self) -> f64 {
        self.time.as_secs() - self.seconds_of_others
    }

    pub(super) fn own_share(&self) -> f64 {
        1.0 - self.seconds_of_others / self.time.as_secs().max(f64::EPSILON)
    }

    pub(super) fn mean_stretch(&self) -> Nanos {
        Nanos(self.time.0 / self.stretches.max(1))
    }
}

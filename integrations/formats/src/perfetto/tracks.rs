//! The format's events, and the rule that slices on one track may nest but not cross.

use std::collections::BTreeMap;
use std::io::{self, Write};

use candle_meter_record::{Interval, Nanos};
use serde_json::{Value, json};

/// Beyond this many at once, which only a damaged file has, a lane is not used again.
const MAX_SHARED_LANES: usize = 256;

/// In the order in which they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Track {
    /// By how many phases enclose them.
    Phases(usize),
    Host,
    Device,
    Gaps,
}

/// What the format calls a thread.
#[derive(Clone, Copy)]
pub(super) struct Lane(u64);

pub(super) struct Events<'w> {
    output: &'w mut dyn Write,
    separator: &'static str,
    /// Processes and threads share their numbers, as on Linux.
    last_id: u64,
}

impl<'w> Events<'w> {
    pub(super) fn begin(output: &'w mut dyn Write) -> io::Result<Self> {
        output.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
        Ok(Self {
            output,
            separator: "\n",
            last_id: 0,
        })
    }

    /// A process whose times count from `offset`.
    pub(super) fn process(&mut self, name: &str, offset: Nanos) -> io::Result<Process<'_, 'w>> {
        let id = self.next_id();
        self.write(&json!({"ph": "M", "name": "process_name", "pid": id, "args": {"name": name}}))?;
        Ok(Process {
            events: self,
            id,
            offset,
            lanes: BTreeMap::new(),
        })
    }

    pub(super) fn end(self) -> io::Result<()> {
        self.output.write_all(b"\n]}\n")
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn write(&mut self, event: &Value) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        self.output.write_all(separator.as_bytes())?;
        self.output.write_all(event.to_string().as_bytes())
    }
}

pub(super) struct Process<'a, 'w> {
    events: &'a mut Events<'w>,
    id: u64,
    offset: Nanos,
    /// Each with the time from which it is free.
    lanes: BTreeMap<Track, Vec<(Lane, Nanos)>>,
}

impl Process<'_, '_> {
    /// The first lane of `track` that is free for `time`, which it then takes. A track needs more
    /// than one for the steps of several threads, or for those inside another step.
    pub(super) fn lane(&mut self, track: Track, time: Interval) -> io::Result<Lane> {
        let lanes = self.lanes.entry(track).or_default();
        let mut shared = lanes.iter_mut().take(MAX_SHARED_LANES);
        if let Some((lane, free_from)) = shared.find(|(_, free_from)| *free_from <= time.start_ns) {
            *free_from = time.end_ns;
            return Ok(*lane);
        }
        let lane = Lane(self.events.next_id());
        lanes.push((lane, time.end_ns));
        let (name, order) = match track {
            Track::Phases(0) => ("phases", 0),
            Track::Phases(_) => ("inner phases", 1),
            Track::Host => ("host", 2),
            Track::Device => ("device", 3),
            Track::Gaps => ("sensor gaps", 4),
        };
        for (what, args) in [
            ("thread_name", json!({"name": name})),
            ("thread_sort_index", json!({"sort_index": order})),
        ] {
            self.events.write(
                &json!({"ph": "M", "name": what, "pid": self.id, "tid": lane.0, "args": args}),
            )?;
        }
        Ok(lane)
    }

    /// Arguments that are unknown are left out.
    pub(super) fn slice(
        &mut self,
        lane: Lane,
        name: &str,
        category: &str,
        time: Interval,
        mut args: Value,
    ) -> io::Result<()> {
        if let Some(args) = args.as_object_mut() {
            args.retain(|_, value| !value.is_null());
        }
        let [start, end] =
            [time.start_ns, time.end_ns.max(time.start_ns)].map(|time| self.micros(time));
        self.events.write(&json!({
            "ph": "X", "name": name, "cat": category, "pid": self.id, "tid": lane.0,
            "ts": start, "dur": end - start, "args": args,
        }))
    }

    /// Perfetto shows `unit` after the name.
    pub(super) fn counter(
        &mut self,
        name: &str,
        unit: &str,
        time: Nanos,
        value: Option<f64>,
    ) -> io::Result<()> {
        let Some(value) = value.filter(|value| value.is_finite()) else {
            return Ok(());
        };
        let ts = self.micros(time);
        self.events.write(
            &json!({"ph": "C", "name": name, "pid": self.id, "ts": ts, "args": {unit: value}}),
        )
    }

    /// In eighths, which a float holds exactly. A reader that adds a start to a duration so finds
    /// the very same end for a slice and for its last child.
    fn micros(&self, time: Nanos) -> f64 {
        ((self.offset + time).0 / 125) as f64 / 8.0
    }
}

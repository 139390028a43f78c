//! Writes the events of Chrome's trace format. Slices on one thread may nest but not overlap, so a
//! track that has overlapping slices is spread over several threads.

use std::collections::BTreeMap;
use std::io::{self, Write};

use candle_meter_record::{Interval, Nanos};
use serde_json::{Value, json};

/// Only this many of a track's threads are reused. Only a damaged file needs more.
const MAX_REUSED_THREADS: usize = 256;

/// A kind of row in the trace. They are shown in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Track {
    /// Phases at this depth of nesting.
    Phases(usize),
    Host,
    Device,
    Memory,
    Gaps,
}

/// One row of a track, which the format calls a thread.
#[derive(Clone, Copy)]
pub(super) struct ThreadId(u64);

/// The trace file's list of events.
pub(super) struct Events<'w> {
    output: &'w mut dyn Write,
    separator: &'static str,
    /// Processes and threads are numbered in one sequence, as on Linux.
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

    /// Starts a process whose times count from `offset`.
    pub(super) fn process(&mut self, name: &str, offset: Nanos) -> io::Result<Process<'_, 'w>> {
        let id = self.next_id();
        self.write(&json!({"ph": "M", "name": "process_name", "pid": id, "args": {"name": name}}))?;
        Ok(Process {
            events: self,
            id,
            offset,
            threads: BTreeMap::new(),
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

/// Writes the events of one process.
pub(super) struct Process<'a, 'w> {
    events: &'a mut Events<'w>,
    id: u64,
    offset: Nanos,
    /// The threads of each track, each with the time from which it is free.
    threads: BTreeMap<Track, Vec<(ThreadId, Nanos)>>,
}

impl Process<'_, '_> {
    /// Reserves the first thread of `track` that is free during `time`. A track needs more
    /// than one for the steps of several threads, or for those inside another step.
    pub(super) fn reserve_thread(&mut self, track: Track, time: Interval) -> io::Result<ThreadId> {
        let threads = self.threads.entry(track).or_default();
        let mut reusable = threads.iter_mut().take(MAX_REUSED_THREADS);
        if let Some((thread, free_from)) =
            reusable.find(|(_, free_from)| *free_from <= time.start_ns)
        {
            *free_from = time.end_ns;
            return Ok(*thread);
        }
        let thread = ThreadId(self.events.next_id());
        threads.push((thread, time.end_ns));
        let (name, order) = match track {
            Track::Phases(0) => ("phases", 0),
            Track::Phases(_) => ("inner phases", 1),
            Track::Host => ("host", 2),
            Track::Device => ("device", 3),
            Track::Memory => ("memory by layer", 4),
            Track::Gaps => ("sensor gaps", 5),
        };
        for (what, args) in [
            ("thread_name", json!({"name": name})),
            ("thread_sort_index", json!({"sort_index": order})),
        ] {
            self.events.write(
                &json!({"ph": "M", "name": what, "pid": self.id, "tid": thread.0, "args": args}),
            )?;
        }
        Ok(thread)
    }

    /// Writes a slice. Arguments that are null are left out.
    pub(super) fn slice(
        &mut self,
        thread: ThreadId,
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
            "ph": "X", "name": name, "cat": category, "pid": self.id, "tid": thread.0,
            "ts": start, "dur": end - start, "args": args,
        }))
    }

    /// Writes a counter's value, if it is known. Perfetto shows `unit` after the name.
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

    /// Rounds down to eighths of a microsecond, which a float holds exactly. A reader that adds
    /// start and duration then gets exactly the same end for a slice and for its last child.
    fn micros(&self, time: Nanos) -> f64 {
        ((self.offset + time).0 / 125) as f64 / 8.0
    }
}

//! Writes the marks of a [`Trace`], and publishes what each says that the thread is doing.

use std::sync::Arc;
use std::time::Duration;

use candle_meter_record::clock;

use super::mark::{Activity, Mark, Position};
use super::site::Site;
use super::trace::{ClockReading, FaultCount, OpenSpan, ProbedNode, Trace};
use crate::usage;
use crate::warning::Warning;

const MAX_CALLS: usize = 100_000;
const MAX_MARKS: usize = 1_000_000;
/// Beyond this many marks, a probe writes one only where the layer changes.
const MAX_NODE_MARKS: usize = 200_000;
/// Reading the count of page faults takes most of a microsecond, so quick nodes share one reading.
const FAULT_PERIOD: Duration = Duration::from_micros(50);
/// The host cannot launch a kernel in less time than this.
const MIN_LAUNCH_TIME: Duration = Duration::from_micros(1);

impl Trace {
    /// Writes a mark: from now on, the thread does `activity`.
    #[inline]
    pub(super) fn switch(&mut self, activity: Activity) {
        self.count_faults();
        self.write_mark(activity, self.boundary(), false);
    }

    /// For just before a mark. It is a system call, so layers' marks go without.
    #[inline]
    fn count_faults(&mut self) {
        if self.id_source.is_some() && self.clock.is_none() {
            let (start, mark) = (clock::now(), self.marks.len());
            let count = usage::of_thread().map(|usage| FaultCount {
                mark,
                at: start,
                faults: usage.page_faults,
            });
            self.fault_counts.extend(count);
            self.untimed_cost += clock::since(start);
        }
    }

    #[inline]
    fn boundary(&self) -> Position {
        (self.id_source.as_ref()).map_or(Position::Unknown, |ids| Position::Boundary(ids.next()))
    }

    /// Writes the mark of a probe.
    pub(super) fn start_next_node(&mut self) {
        let Some(ProbedNode {
            tensor_id,
            owner,
            variable,
        }) = self.pending_nodes.pop()
        else {
            return;
        };
        self.last_variable = variable;
        self.lacks_node_marks |= self.marks.len() >= MAX_NODE_MARKS;
        if !self.lacks_node_marks || self.activity != Activity::Backward(owner) {
            if (self.fault_counts.last()).is_some_and(|last| clock::since(last.at) >= FAULT_PERIOD)
            {
                self.count_faults();
            }
            self.write_mark(
                Activity::Backward(owner),
                Position::Backward(tensor_id),
                false,
            );
        }
    }

    /// Puts `rerun` between two marks. It returns whether it launched the node's kernels.
    pub(super) fn time_rerun(&mut self, tensor_id: usize, rerun: impl FnOnce() -> bool) {
        self.write_mark(Activity::Meter, Position::Rerun(tensor_id), false);
        let start = clock::now();
        if let (false, Some(mark)) = (rerun(), self.marks.last_mut()) {
            mark.position = Position::Unknown;
        }
        self.launch_time += clock::since(start);
        self.write_mark(Activity::Meter, Position::Unknown, false);
    }

    /// With `may_reuse_event`, the mark shares the last device event if no kernel can have been
    /// launched since.
    #[inline]
    fn write_mark(&mut self, activity: Activity, position: Position, may_reuse_event: bool) {
        // First, so that a layer's time does not start with the meter's work.
        self.publish(activity, position);
        let mut reading = ClockReading::on_host();
        if let Some(clock) = &self.clock {
            let last = self.last_reading();
            if may_reuse_event && reading.at - last.at < MIN_LAUNCH_TIME {
                reading.event = last.event;
            } else {
                let before = reading.at;
                let event = clock.record().map_err(|fault| self.fault = Some(fault));
                reading = ClockReading {
                    at: clock::now(),
                    event: event.ok().flatten(),
                };
                if reading.event.is_some() {
                    self.untimed_cost += clock.cost_of_event(reading.at - before);
                }
                if self.activity == Activity::Meter {
                    self.launch_time += reading.at - before;
                }
            }
        }
        self.push_mark(reading, activity, position);
    }

    /// Like [`switch`](Self::switch), at an instant that was read already.
    #[inline]
    pub(super) fn switch_at(&mut self, reading: ClockReading, activity: Activity) {
        let position = self.boundary();
        self.publish(activity, position);
        self.push_mark(reading, activity, position);
    }

    #[inline]
    fn push_mark(&mut self, reading: ClockReading, activity: Activity, position: Position) {
        self.activity = activity;
        self.marks.push(Mark {
            at: reading.at,
            activity,
            position,
        });
        if self.clock.is_some() {
            self.events.push(reading.event);
        }
    }

    #[inline]
    fn publish(&self, activity: Activity, position: Position) {
        let Some(running) = &self.running else {
            return;
        };
        let (part, call) = activity.part();
        running.update(|work| {
            work.tensors_before += usize::from(position.boundary().is_some());
            work.part = Some(part);
            if !Arc::ptr_eq(&work.phase, &self.phase) {
                work.phase = self.phase.clone();
            }
            if let Position::Backward(_) = position {
                work.variable = self.last_variable;
            }
            let site = self.calls.get(call.index());
            work.module = site.map_or("", |site| site.origin.module);
            site.map_or("", |site| self.calls.name(site))
                .clone_into(&mut work.name);
        });
    }

    /// Like [`switch`](Self::switch), and gives the tensors from now on to the layer call in `to`.
    #[inline]
    pub(super) fn cross_layer_boundary(&mut self, to: Activity) {
        let position = self.boundary();
        let no_new_tensor = matches!(position, Position::Boundary(id) if self.calls.owners.start_range(id, to.call()));
        self.write_mark(to, position, no_new_tensor);
    }

    /// Begins an activity that is not a layer call.
    pub(super) fn begin(&mut self, activity: Activity) -> Option<OpenSpan> {
        if self.marks.len() >= MAX_MARKS {
            self.warn(Warning::Limit("1,000,000 marks in one step"));
            return None;
        }
        let span = self.open_span();
        self.switch(activity);
        Some(span)
    }

    /// Begins a layer call.
    #[inline]
    pub(super) fn enter(&mut self, site: &Site<'_>) -> Option<OpenSpan> {
        if let Activity::Recompute(_) = self.activity {
            return self.enter_replayed();
        }
        if self.calls.len() > MAX_CALLS {
            self.warn(Warning::Limit("100,000 layer calls in one step"));
            return None;
        }
        let (span, parent) = (self.open_span(), self.activity.call());
        let call = self.calls.add(site, parent, self.passes);
        self.cross_layer_boundary(Activity::Forward(call));
        Some(span)
    }

    /// Begins a layer call in a block's second run, as a repeat of a call in its first.
    fn enter_replayed(&mut self) -> Option<OpenSpan> {
        let call = self.calls.id_at(self.next_replayed_call)?;
        self.next_replayed_call += 1;
        let span = self.open_span();
        self.cross_layer_boundary(Activity::Recompute(call));
        Some(span)
    }

    /// Ends `span` if it belongs to this trace, and returns whether it does.
    #[inline]
    pub(super) fn end(&mut self, span: &OpenSpan) -> bool {
        match self.activity {
            _ if span.trace != self.id => return false,
            Activity::Forward(_) | Activity::Recompute(_) => {
                self.cross_layer_boundary(span.interrupted)
            }
            _ => self.switch(span.interrupted),
        }
        true
    }

    #[inline]
    fn open_span(&self) -> OpenSpan {
        OpenSpan {
            trace: self.id,
            interrupted: self.activity,
        }
    }
}

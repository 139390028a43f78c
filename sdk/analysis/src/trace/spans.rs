//! Converts a step's timeline to nested spans.
//!
//! candle's backward pass may leave a layer and come back to it, so one call can have several
//! backward spans. No two spans overlap, unless one is inside the other.

use std::sync::Arc;

use candle_meter_record::{Call, Interval, Layer, Nanos, Part, Segment, Step};

use crate::energy::StepPower;
use crate::layer_rows::{self, Layers};

/// A contiguous time in one part of a step, or in one layer call within that part.
#[derive(Clone, Debug)]
pub struct Span {
    /// Data, forward, backward or optimizer. The rest of a step has no span.
    pub part: Part,
    /// `None` for the span of the part itself.
    pub call: Option<LayerCall>,
    /// How many spans enclose it.
    pub depth: usize,
    /// When it ran, by the run's clock.
    pub ran: Interval,
    /// When the host was in it, if the run's clock is the device's.
    pub host: Option<Interval>,
    /// Its share of the step's energy.
    pub joules: Option<f64>,
}

/// The call that a span belongs to.
#[derive(Clone, Debug)]
pub struct LayerCall {
    /// The layer that was called.
    pub layer: Arc<Layer>,
    /// Its index in the step's calls.
    pub index: usize,
    /// What it and the calls inside it keep alive for the backward pass.
    pub activation_bytes: Option<u64>,
}

impl Span {
    /// The layer's path, or else the part's name.
    pub fn name(&self) -> &str {
        self.call
            .as_ref()
            .map_or(self.part.name(), |call| &call.layer.path)
    }
}

/// A step's calls as a tree. The root is the first call, which belongs to no layer and represents
/// the part itself.
struct CallTree {
    parents: Vec<usize>,
    calls: Vec<Option<LayerCall>>,
}

impl CallTree {
    fn new(calls: &[Call], layers: &Layers) -> Self {
        let (mut parents, mut enclosing) = (vec![0], Vec::<usize>::new());
        for (index, call) in calls.iter().enumerate().skip(1) {
            while enclosing
                .pop_if(|outer| calls[*outer].depth >= call.depth)
                .is_some()
            {}
            parents.push(enclosing.last().copied().unwrap_or(0));
            enclosing.push(index);
        }
        let own_bytes = |call: &Call| Some(call.graph.as_ref()?.retained());
        let mut bytes: Vec<_> = calls.iter().map(own_bytes).collect();
        for index in (1..calls.len()).rev() {
            let both = bytes[parents[index]].into_iter().chain(bytes[index]);
            bytes[parents[index]] = both.reduce(u64::saturating_add);
        }
        let call = |index: usize| {
            (index > 0).then(|| LayerCall {
                layer: layer_rows::declared(layers, calls[index].layer),
                index,
                activation_bytes: bytes[index],
            })
        };
        Self {
            calls: (0..parents.len()).map(call).collect(),
            parents,
        }
    }

    /// The index of a segment's call. An index out of range, from a damaged file, counts as the
    /// root.
    fn call_of(&self, segment: &Segment) -> usize {
        if segment.call < self.calls.len() {
            segment.call
        } else {
            0
        }
    }

    /// For each call, the kind of the nearest calibrated layer around it.
    fn calibrated_kinds(&self, power: &StepPower<'_>) -> Vec<Option<&str>> {
        let mut kinds = vec![None];
        for call in self.calls.iter().flatten() {
            let own = Some(&*call.layer.kind).filter(|kind| power.is_calibrated(kind));
            kinds.push(own.or(kinds[self.parents[call.index]]));
        }
        kinds
    }
}

/// A point in a step: on both clocks, and in the energy so far.
#[derive(Clone, Copy)]
struct Cursor {
    run: Nanos,
    host: Option<Nanos>,
    joules: Option<f64>,
}

struct SpanBuilder<'a> {
    tree: &'a CallTree,
    now: Cursor,
    spans: Vec<Span>,
    /// The open spans, outermost first: each one's call, its index in `spans`, and its start.
    open: Vec<(usize, usize, Cursor)>,
    is_open: Vec<bool>,
}

pub(super) fn nest(step: &Step, layers: &Layers, power: &StepPower<'_>) -> Vec<Span> {
    let tree = CallTree::new(&step.calls, layers);
    let kinds = tree.calibrated_kinds(power);
    let joules = power.share_over(&step.timeline, |segment| kinds[tree.call_of(segment)]);
    let mut builder = SpanBuilder {
        tree: &tree,
        now: Cursor {
            run: step.extent().start_ns,
            host: step.host.and(Some(step.start_ns)),
            joules: joules.as_ref().and(Some(0.0)),
        },
        spans: Vec::with_capacity(2 * step.calls.len() + 4),
        open: Vec::new(),
        is_open: vec![false; tree.calls.len()],
    };
    for (index, segment) in step.timeline.iter().enumerate() {
        builder.enter(segment);
        let now = &mut builder.now;
        now.run += segment.duration_ns;
        now.host = now
            .host
            .map(|host| host + segment.host_ns.unwrap_or_default());
        now.joules = now
            .joules
            .zip(joules.as_ref())
            .map(|(sum, each)| sum + each[index]);
    }
    builder.close_down_to(None);
    builder.spans
}

impl SpanBuilder<'_> {
    fn enter(&mut self, segment: &Segment) {
        let part = self.open.first().map(|&(_, span, _)| self.spans[span].part);
        if part != Some(segment.part) {
            self.close_down_to(None);
        }
        if matches!(segment.part, Part::Meter | Part::Other | Part::Away) {
            return;
        }
        let (mut to_open, mut next) = (Vec::new(), Some(self.tree.call_of(segment)));
        while let Some(call) = next.filter(|&call| !self.is_open[call]) {
            to_open.push(call);
            next = (call > 0).then(|| self.tree.parents[call]);
        }
        self.close_down_to(next);
        for call in to_open.into_iter().rev() {
            self.spans.push(Span {
                part: segment.part,
                call: self.tree.calls[call].clone(),
                depth: self.open.len(),
                ran: Interval::default(),
                host: None,
                joules: None,
            });
            self.open.push((call, self.spans.len() - 1, self.now));
            self.is_open[call] = true;
        }
    }

    fn close_down_to(&mut self, kept: Option<usize>) {
        while let Some((call, span, start)) = self.open.pop_if(|(call, ..)| Some(*call) != kept) {
            let (span, end) = (&mut self.spans[span], self.now);
            let between = |start_ns, end_ns| Interval { start_ns, end_ns };
            span.ran = between(start.run, end.run);
            span.host = start
                .host
                .zip(end.host)
                .map(|(start, end)| between(start, end));
            span.joules = start.joules.zip(end.joules).map(|(start, end)| end - start);
            self.is_open[call] = false;
        }
    }
}

//! Detects a device that waits: for data (`input-bound`), or for the host to launch kernels
//! (`launch-bound`).

use candle_meter_record::{Basis, Finding, FindingCode, Nanos, Parts, Step, Window};

use crate::DATA_PATH;
use crate::text::cell;

/// Steps are checked in periods of at least this many.
const MIN_STEPS: u64 = 10;
/// A period lasts a tenth of the run so far, within this range, so that a hiccup late in a run is
/// no finding.
const PERIOD_RANGE_S: [f64; 2] = [2.0, 600.0];
/// A run that ends within its first period is checked if it had this many steps.
const MIN_STEPS_AT_END: u64 = 4;

/// A run is input-bound if it waits for data for this share of its time.
const MIN_DATA_SHARE: f64 = 0.25;
/// A shorter wait in one step is only the loop's own bookkeeping.
const MIN_WAIT: Nanos = Nanos(500_000);
/// How many steps must wait. One long wait, as for a checkpoint or a new epoch, says nothing about
/// the loader.
const MIN_WAITS: u64 = 3;

/// A host that needs this share of the device's time to queue the work is not ahead of the device.
/// It may just be blocked by a busy device, so `MAX_BUSY_SHARE` or `MAX_NODE_S` must apply too.
const MIN_HOST_SHARE: f64 = 0.9;
/// A launch-bound GPU runs kernels for less than this share of the time, not counting the wait for
/// data.
const MAX_BUSY_SHARE: f64 = 0.7;
/// NVML's utilisation is a mean over up to this long, so an earlier reading includes time before the steps.
const UTILIZATION_PERIOD: Nanos = Nanos(1_000_000_000);
/// If utilisation is unknown, a node's forward time must be below this. A launch takes 5 to 20 µs.
const MAX_NODE_S: f64 = 40e-6;
/// A device that is this far behind the host has work queued. A full queue is a thousand launches.
const BACKLOG: Nanos = Nanos(1_000_000);

#[derive(Default)]
pub(super) struct WaitDetector {
    pub(super) is_on_cuda: bool,
    period: Period,
    checked_time: Nanos,
}

#[derive(Default)]
struct Period {
    first_step: u64,
    steps: u64,
    parts: Parts,
    waits: u64,
    data_basis: Basis,
    host: Option<Parts>,
    /// The graph nodes in the detailed steps.
    nodes: u64,
    /// The forward time of those nodes.
    forward: Nanos,
    /// The device's time in the detailed steps: without a backlog of queued work, and with one.
    by_backlog: [Nanos; 2],
    /// The sum and the number of the readings of the GPU's utilisation.
    busy: (f64, f64),
}

impl WaitDetector {
    pub(super) fn add_step(&mut self, step: &Step) -> Option<Finding> {
        if !step.training || step.warmup {
            return None;
        }
        self.period.add(step);
        let time = self.period.parts.total();
        let min_s =
            (self.checked_time.as_secs() / 10.0).clamp(PERIOD_RANGE_S[0], PERIOD_RANGE_S[1]);
        if self.period.steps < MIN_STEPS || time.as_secs() < min_s {
            return None;
        }
        self.checked_time += time;
        std::mem::take(&mut self.period).check(self.is_on_cuda)
    }

    pub(super) fn add_window(&mut self, window: &Window) {
        let busiest = window
            .gpus()
            .filter_map(|gpu| gpu.utilization_percent)
            .max();
        let has_settled = self.checked_time + self.period.parts.total() >= UTILIZATION_PERIOD;
        if let Some(percent) = busiest.filter(|_| has_settled && self.period.steps > 0) {
            let (sum, readings) = &mut self.period.busy;
            (*sum, *readings) = (*sum + f64::from(percent) / 100.0, *readings + 1.0);
        }
    }

    pub(super) fn end(&self) -> Option<Finding> {
        let is_whole_run =
            self.checked_time == Nanos::ZERO && self.period.steps >= MIN_STEPS_AT_END;
        self.period.check(self.is_on_cuda).filter(|_| is_whole_run)
    }
}

impl Period {
    fn add(&mut self, step: &Step) {
        if self.steps == 0 {
            self.first_step = step.index;
        }
        self.steps += 1;
        self.parts += step.parts;
        let wait = step.parts.data_ns;
        let is_long = wait.as_secs() >= MIN_DATA_SHARE * step.parts.total().as_secs();
        self.waits += u64::from(is_long && wait >= MIN_WAIT);
        self.data_basis = step.data_basis;
        if let Some(host) = step.host {
            *self.host.get_or_insert_default() += host;
        }
        let (mut on_device, mut on_host) = (step.extent().start_ns, step.start_ns);
        for part in &step.timeline {
            on_device += part.duration_ns;
            on_host += part.host_ns.unwrap_or(part.duration_ns);
            self.by_backlog[usize::from(on_device > on_host + BACKLOG)] += part.duration_ns;
        }
        for call in &step.calls {
            if let Some(graph) = &call.graph {
                self.nodes = self.nodes.saturating_add(graph.nodes);
                self.forward += call.own.forward_ns;
            }
        }
    }

    fn check(&self, is_on_cuda: bool) -> Option<Finding> {
        let finding = self
            .input_bound(is_on_cuda)
            .or_else(|| self.launch_bound())?;
        Some(finding.since(self.first_step))
    }

    fn data_share(&self) -> f64 {
        self.parts.data_ns.as_secs() / self.parts.total().as_secs()
    }

    fn input_bound(&self, is_on_cuda: bool) -> Option<Finding> {
        let where_to_build = match is_on_cuda {
            true => {
                " On that thread, build them on the CPU. Call `to_device` on the training thread: \
                 each thread has its own CUDA stream, so a copy from another could arrive too late."
            }
            false => "",
        };
        let (wait, unmarked) = match self.data_basis {
            Basis::Measured => ("The wait for data", ""),
            _ => (
                "The gap between steps",
                " If the gap is not loading, wrap the batches in `meter.data(..)` to tell them apart.",
            ),
        };
        (self.data_share() >= MIN_DATA_SHARE && self.waits >= MIN_WAITS).then(|| {
            let message = format!(
                "{wait} took {} of {} steps from step {} on, or {} each. Prepare the next batches \
                 on another thread, or once before training.{where_to_build}{unmarked}",
                cell::share(self.data_share(), 1.0),
                self.steps,
                self.first_step,
                cell::duration(self.parts.data_ns.as_secs() / self.steps as f64),
            );
            Finding::new(FindingCode::InputBound, message).in_layer(Some(DATA_PATH))
        })
    }

    fn launch_bound(&self) -> Option<Finding> {
        let queued = |parts: Parts| {
            let work = [parts.forward_ns, parts.backward_ns, parts.optimizer_ns];
            work.into_iter().flatten().sum::<Nanos>().as_secs() / self.steps as f64
        };
        let (host_s, device_s) = (queued(self.host?), queued(self.parts));
        let busy = self.busy.0 / self.busy.1 / (1.0 - self.data_share());
        let node_s = self.forward.as_secs() / self.nodes as f64;
        let evidence = if self.busy.1 > 0.0 {
            (busy < MAX_BUSY_SHARE)
                .then(|| format!("kernels ran for {} of that time", cell::share(busy, 1.0)))
        } else {
            (node_s < MAX_NODE_S)
                .then(|| format!("an operation took only {}", cell::duration(node_s)))
        };
        let message = format!(
            "The host took {} to queue a step's work, the GPU finished it in {}, and {}. A larger \
             batch would take little more time. Otherwise, use fewer and larger operations, and \
             do not read a tensor back to the host in the middle of a step.",
            cell::duration(host_s),
            cell::duration(device_s),
            evidence?,
        );
        let keeps_up = self.by_backlog[0] >= self.by_backlog[1];
        (keeps_up && host_s >= MIN_HOST_SHARE * device_s)
            .then(|| Finding::new(FindingCode::LaunchBound, message))
    }
}

//! Opens a thread's steps, and sends the trace of each to the worker when it ends.

use candle_meter_record::{DEFAULT_PHASE, Shortage};

use super::mark::Activity;
use super::phase::PhaseFrame;
use super::scope_id::ScopeId;
use super::step::OpenStep;
use super::thread_state::ThreadState;
use super::trace::TraceKind;
use crate::graph::CallId;
use crate::memory::gauge;
use crate::usage;

/// The worker is woken for each of a phase's first steps, as they change the forecast most.
const URGENT_STEPS: u64 = 32;
/// Memory is read often from the start of each phase's first steps.
const WATCHED_STEPS: u64 = 2;

impl ThreadState {
    pub(crate) fn open_step(&mut self) -> ScopeId {
        self.end_step();
        if self.frame.trace.has_detail() {
            self.send_out_of_step();
        }
        if self.frame.loaders.has_unknown_loader() {
            self.frame.loaders.credit_latest(self.tensors_so_far());
        }
        let (session, frame) = (&*self.session, &mut self.frame);
        let history = &mut self.histories[frame.history];
        let follows_slow_step = session.sends_traces
            && (history.last_was_slow || session.queue.take_slow_step())
            && history.sampler.allows_extra();
        let weight = history
            .sampler
            .next_weight(session.detail, session.warmup_steps);
        if (follows_slow_step || weight.is_some()) && !session.queue.is_congested() {
            frame.trace.enable_detail(self.id_source.clone());
            frame.trace.is_inspected = self.health.inspects_next();
        }
        let step = OpenStep::new(weight.unwrap_or(0), session.traceparent());
        let id = frame.step.insert(step).id;
        let is_early = history.sampler.steps() < WATCHED_STEPS;
        if frame.trace.has_detail() && (session.id_sampler.is_some() || is_early) {
            // Waking a sampling thread can take longer than a model's first layers.
            frame.trace.switch(Activity::Meter);
        }
        if is_early {
            session.memory.expect_rise();
        }
        (session.memory.running)
            .update(|work| (work.step, work.size) = (Some(session.step_index()), [None; 2]));
        self.begin_forward_pass();
        self.frame.trace.switch(Activity::Forward(CallId::UNOWNED));
        id
    }

    /// Starts to sample a detailed step, if a backward pass may still come and show its graph.
    pub(super) fn begin_forward_pass(&mut self) -> Option<()> {
        let tensors = self.tensors_so_far();
        self.session
            .memory
            .running
            .update(|work| work.begin_pass(tensors));
        let (trace, history) = (&mut self.frame.trace, &self.histories[self.frame.history]);
        let expects_pass = history.sampler.steps() == 0 || trace.passes < history.most_passes;
        let step = self.frame.step.as_mut()?;
        if trace.has_detail() && expects_pass {
            let (session, weight) = (&self.session, step.info.detail_weight);
            let taken = session.samples_taken();
            let period = history.sampler.id_period(session.detail, weight, taken);
            let in_step = taken - *step.samples_before.get_or_insert(taken);
            let is_first = trace.passes == 0;
            let (sampling, start) = session
                .id_sampler
                .as_ref()?
                .start(period, in_step, is_first);
            step.sampling = Some(sampling);
            if is_first {
                trace.pass_start = start;
            }
        }
        Some(())
    }

    pub(crate) fn update_step(
        &mut self,
        id: ScopeId,
        update: impl FnOnce(&mut OpenStep),
    ) -> Option<()> {
        let frames = std::iter::once(&mut self.frame).chain(&mut self.outer_frames);
        let mut steps = frames.filter_map(|frame| frame.step.as_mut());
        let step = steps.find(|step| step.id == id)?;
        update(step);
        let size = [step.info.values.samples, step.info.values.tokens];
        let has_failed = step.loss.is_some()
            && step
                .info
                .values
                .loss
                .is_some_and(|loss| !loss.0.is_finite());
        self.session.memory.running.update(|work| work.size = size);
        if has_failed {
            self.examine_given_loss();
        }
        Some(())
    }

    /// Notes in the trace what the thread is doing, as a GPU's memory has or may have run out.
    pub(super) fn note_shortage(&mut self, shortage: Shortage) {
        let (session, tensors) = (
            &self.session,
            self.id_source.as_ref().map(|_| self.tensors_so_far()),
        );
        let note = (session.memory.running).describe(
            shortage,
            tensors,
            gauge::pool_peak_bytes(&session.device),
        );
        self.frame.trace.out_of_memory = Some(note.into());
    }

    pub(crate) fn close_step(&mut self, id: ScopeId) {
        let has_step = |frame: &PhaseFrame| frame.step.as_ref().is_some_and(|step| step.id == id);
        self.close_in_frame(has_step, Self::end_step);
    }

    /// Ends the innermost phase's step, if it has one, and sends its trace to the worker.
    pub(super) fn end_step(&mut self) {
        let Some(OpenStep { mut info, .. }) = self.frame.step.take() else {
            return;
        };
        if self.session.device.is_cuda()
            && !info.is_training()
            && self.frame.trace.out_of_memory.is_none()
        {
            self.note_shortage(Shortage::DeviceNearlyFull);
        }
        self.session.memory.end_of_work();
        if info.is_training() {
            self.check_weights(info.optimizers);
        }
        let (session, frame) = (&*self.session, &mut self.frame);
        session.memory.running.update(|work| work.step = None);
        frame.trace.is_off_main_thread = frame.trace.has_detail() && usage::is_off_main_thread();
        frame.trace.switch(Activity::Gap);
        let mut trace = session.cut_trace(&mut frame.trace, Activity::Gap);

        let history = &mut self.histories[frame.history];
        if trace.has_detail() {
            history.sampler.forward_time = trace.forward_time();
        }
        history.most_passes = history.most_passes.max(trace.passes);
        let (time, cost) = trace.time_and_cost(session.mark_cost);
        let is_warm = history.sampler.steps() >= session.warmup_steps;
        // Only training steps that follow one another can share a reading.
        let may_share = is_warm && info.is_training() && !trace.has_detail();
        if self.usage.is_due_after(time) || !may_share {
            self.usage.add_to(&mut trace.usage);
        }
        // Either the host or the device may be the bottleneck, so both costs count.
        let device_cost = session.queue.device_cost();
        let detail = cost.map(|cost| (cost + device_cost, info.detail_weight));
        history.sampler.add_step(time, detail, session.warmup_steps);
        info.unrelated_loaders = frame.loaders.end_step();
        info.detail_cost = cost;
        let own_time = time.saturating_sub(cost.unwrap_or_default());
        info.slow = is_warm && session.clock.is_none() && history.slow_steps.is_slow(own_time);
        history.last_was_slow = info.slow;
        history.last_was_training = info.is_training();
        history.has_detached_layers =
            history.has_detached_layers || (info.is_training() && trace.has_uses_outside_graphs());

        if info.is_training() || *trace.phase == *DEFAULT_PHASE {
            info.index = session.next_step_index();
        } else {
            info.index = history.non_training_steps;
            history.non_training_steps += 1;
        }
        trace.kind = TraceKind::Step(info);
        session.queue.send(trace);
        if history.sampler.steps() <= URGENT_STEPS {
            session.queue.wake_worker();
        }
    }
}

//! What a run's training thread is doing, for any thread that finds that memory has run out.

use std::sync::{Arc, Mutex};

use candle_meter_record::{OutOfMemory, Part, Shortage};

use heck::ToSnakeCase;

use crate::graph::VariableNames;
use crate::sync::lock_unless_stuck;

/// No more names than this are followed.
const MAX_NAMES: usize = 64;

/// With several training threads, it has the latest change of any.
#[derive(Default)]
pub(crate) struct RunningWork(Mutex<Work>);

#[derive(Default)]
pub(crate) struct Work {
    pub(crate) phase: Arc<str>,
    pub(crate) step: Option<u64>,
    pub(crate) part: Option<Part>,
    /// The running layer's name, or else its type. Both are empty outside layers.
    pub(crate) name: String,
    pub(crate) module: &'static str,
    /// The tensor id of the last variable that the pass has come to.
    pub(crate) variable: Option<usize>,
    pub(crate) names: Arc<VariableNames>,
    /// How many tensors had been made when the pass began, plus the ids that its marks have taken.
    pub(crate) tensors_before: usize,
    pub(crate) size: [Option<u64>; 2],
    pub(crate) initial_bytes: Option<u64>,
    retained: Vec<(String, u64)>,
}

impl RunningWork {
    /// Never waits. A change is lost only while another thread reads or changes it.
    #[inline]
    pub(crate) fn update(&self, change: impl FnOnce(&mut Work)) {
        if let Ok(mut work) = self.0.try_lock() {
            change(&mut work);
        }
    }

    /// `tensors` is how many the process has made, with the one that counting them makes.
    pub(crate) fn describe(
        &self,
        shortage: Shortage,
        tensors: Option<usize>,
        allocated_bytes: Option<u64>,
    ) -> OutOfMemory {
        let (locked, unknown) = (lock_unless_stuck(&self.0), Work::default());
        let work = locked.as_deref().unwrap_or(&unknown);
        let part = work.part.unwrap_or(Part::Other);
        let made = tensors.and_then(|tensors| tensors.checked_sub(work.tensors_before + 1));
        let variable = work.variable.and_then(|variable| work.names.get(&variable));
        OutOfMemory {
            shortage,
            phase: work.phase.to_string(),
            step: work.step,
            part,
            layer: work.layer(),
            variable: variable.filter(|name| !name.is_empty()).cloned(),
            tensors: made
                .filter(|_| part == Part::Forward && work.step.is_some())
                .map(|made| made as u64),
            size: work.size,
            allocated_bytes,
            initial_bytes: work.initial_bytes,
            retained: work.retained.clone(),
        }
    }
}

impl Work {
    pub(crate) fn begin_pass(&mut self, tensors: usize) {
        (self.tensors_before, self.variable) = (tensors, None);
        self.retained.clear();
    }

    /// Notes what the running layer has added to the graph.
    pub(crate) fn retain(&mut self, bytes: u64) -> Option<()> {
        let (layer, has_room) = (self.layer()?, self.retained.len() < MAX_NAMES);
        match self.retained.iter_mut().find(|(name, _)| *name == layer) {
            Some((_, sum)) => *sum += bytes,
            None => self.retained.extend(has_room.then_some((layer, bytes))),
        }
        Some(())
    }

    fn layer(&self) -> Option<String> {
        let name = match &*self.name {
            "" => short_type_name(self.module).to_snake_case(),
            name => name.to_owned(),
        };
        (!name.is_empty()).then_some(name)
    }
}

/// `SelfAttention` for `my::model::SelfAttention<T>`.
pub(crate) fn short_type_name(full: &'static str) -> &'static str {
    let without_generics = full.split('<').next().unwrap_or_default();
    without_generics.rsplit("::").next().unwrap_or_default()
}

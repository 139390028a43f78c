//! Opening and closing a lane's phases.

use std::sync::Arc;

use candle_meter_record::Reference;

use super::{History, Lane, Level, Stay};
use crate::capture::loaders::Loaders;
use crate::capture::{Activity, Subject, Token, Trace, shortened};
use crate::warning::Warning;

const MORE_PHASES: &str = "(more phases)";

impl Lane {
    pub(crate) fn open_phase(&mut self, name: &str, reference: Option<Reference>) -> Token {
        let token = Token::new();
        self.start_phase(token, shortened(name).to_owned(), reference);
        token
    }

    pub(crate) fn close_phase(&mut self, token: Token) {
        let is_it = |level: &Level| level.stay.as_ref().is_some_and(|stay| stay.token == token);
        self.close_where(is_it, |lane| drop(lane.end_phase()));
    }

    /// Guards may be dropped in any order, as in `phase = meter.phase("next")`. The phases inside
    /// the level that closes are ended, and then started again one level further out.
    pub(super) fn close_where(
        &mut self,
        is_target: impl Fn(&Level) -> bool,
        close: impl FnOnce(&mut Self),
    ) {
        if !is_target(&self.level) && !self.outer.iter().any(&is_target) {
            return;
        }
        let mut inner = Vec::new();
        while !is_target(&self.level) {
            inner.extend(self.end_phase());
        }
        close(self);
        for stay in inner.into_iter().rev() {
            self.start_phase(stay.token, stay.name, stay.reference);
        }
    }

    fn start_phase(&mut self, token: Token, name: String, reference: Option<Reference>) {
        let mut path: Arc<str> = match self.level.stay {
            Some(_) => format!("{}/{name}", self.level.trace.phase).into(),
            None => name.as_str().into(),
        };
        if !self.history_of.contains_key(&path) && !self.session.admits_phase(&path) {
            // It stays inside the enclosing phase, whose time and energy include its own.
            path = match (&self.level.stay, &self.level.trace.phase) {
                (None, _) => MORE_PHASES.into(),
                (_, outer) if outer.ends_with(MORE_PHASES) => outer.clone(),
                (_, outer) => format!("{outer}/{MORE_PHASES}").into(),
            };
        }
        let history = *self.history_of.entry(path.clone()).or_insert_with(|| {
            self.histories.push(History::default());
            self.histories.len() - 1
        });

        let interrupted = self.level.trace.activity();
        self.level.trace.switch(Activity::Away);
        let opened = self.level.trace.last_stamp();
        let level = Level {
            trace: Trace::start(&self.session, path, opened.clone(), Activity::Away),
            step: None,
            loaders: Loaders::default(),
            history,
            stay: Some(Stay {
                token,
                name,
                reference,
                opened,
                interrupted,
                has_loose_backward: false,
            }),
        };
        self.outer.push(std::mem::replace(&mut self.level, level));
    }

    /// Ends the innermost named phase, if there is one.
    pub(super) fn end_phase(&mut self) -> Option<Stay> {
        self.level.stay.as_ref()?;
        self.end_step();
        self.level.trace.switch(Activity::Away);
        let Level { trace, stay, .. } = std::mem::replace(&mut self.level, self.outer.pop()?);
        let (stay, closed) = (stay?, trace.last_stamp());

        let (path, opened) = (trace.phase.clone(), stay.opened.clone());
        let mut whole = Trace::start(&self.session, path, opened, Activity::Gap);
        whole.switch_at(closed.clone(), Activity::Away);
        whole.subject = Subject::Phase(stay.reference.clone());
        whole.fault.clone_from(&trace.fault);
        if trace.phase.ends_with(MORE_PHASES) {
            whole.warn(Warning::PhaseLimit);
        }
        match trace.has_detail() {
            true => self.session.outbox.send(trace),
            false => self.session.outbox.discard(trace),
        }
        self.session.outbox.send(whole);

        self.level.trace.switch_at(closed, stay.interrupted);
        if stay.interrupted.is_outside_steps() {
            self.send_loose_if_due();
        }
        Some(stay)
    }
}

//! Syncs the run file to the disk periodically, so that it survives a power loss.

use std::io;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::clock::Instant;

const INTERVAL: Duration = Duration::from_secs(30);

/// Runs each sync on a thread of its own. Behind a large checkpoint a sync can take many seconds,
/// during which the writer's thread would fall behind the run and lose steps.
#[derive(Default)]
pub(super) struct Syncer {
    due: Option<Instant>,
    running: Option<JoinHandle<io::Result<()>>>,
}

impl Syncer {
    /// If a sync is due, starts the job that `prepare` returns. Never blocks, so an error may be
    /// that of an earlier sync.
    pub(super) fn poll<Job>(
        &mut self,
        now: Instant,
        prepare: impl FnOnce() -> io::Result<Job>,
    ) -> io::Result<()>
    where
        Job: FnOnce() -> io::Result<()> + Send + 'static,
    {
        if matches!(&self.running, Some(sync) if !sync.is_finished()) {
            return Ok(());
        }
        self.wait()?;
        if now >= *self.due.get_or_insert(now + INTERVAL) {
            self.due = Some(now + INTERVAL);
            let thread = thread::Builder::new().name("candle-sync".into());
            self.running = Some(thread.spawn(prepare()?)?);
        }
        Ok(())
    }

    /// Waits for the sync that is under way, if one is.
    pub(super) fn wait(&mut self) -> io::Result<()> {
        let outcome = self.running.take().and_then(|sync| sync.join().ok());
        outcome.unwrap_or(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::clock;

    #[test]
    fn a_sync_starts_every_half_minute() {
        let (mut syncer, start, mut seconds) = (Syncer::default(), clock::now(), Vec::new());
        for second in 0..100 {
            let prepare = || {
                seconds.push(second);
                Ok(|| Ok(()))
            };
            let now = start + Duration::from_secs(second);
            syncer.poll(now, prepare).unwrap();
            syncer.wait().unwrap();
        }
        assert_eq!(seconds, [30, 60, 90]);
    }

    #[test]
    fn a_sync_that_hangs_holds_nothing_up_and_its_error_comes_later() {
        let (mut syncer, start) = (Syncer::default(), clock::now());
        let (mut disks, mut now) = (Vec::new(), start);
        for _ in 0..5 {
            let prepare = || {
                let (disk, answer) = mpsc::channel::<io::Error>();
                disks.push(disk);
                Ok(move || answer.recv().map_or(Ok(()), Err))
            };
            syncer.poll(now, prepare).unwrap();
            now += INTERVAL;
        }
        assert_eq!(disks.len(), 1);
        disks[0].send(io::ErrorKind::StorageFull.into()).unwrap();
        assert_eq!(
            syncer.wait().unwrap_err().kind(),
            io::ErrorKind::StorageFull
        );
    }
}

//! Runs a trial in a process group of its own, and kills the whole group afterwards. A process that
//! one trial left behind would slow the next.

use std::fs::File;
use std::io;
use std::process::{Child, Command, ExitStatus};

/// A running trial. Dropping this kills the trial and, on Unix, every process that it started.
pub(crate) struct ProcessGroup {
    trial: Child,
    #[cfg(unix)]
    watchdog: Child,
    #[cfg(unix)]
    lock: File,
}

impl ProcessGroup {
    /// Starts `trial`. The group's leader is a watchdog shell, which kills the group when a pipe
    /// from this process closes. So the group dies with this process, even after `kill -9`.
    #[cfg(unix)]
    pub(crate) fn spawn(trial: &mut Command, lock: File) -> io::Result<Self> {
        use std::os::unix::process::CommandExt;
        use std::process::Stdio;

        let mut watchdog = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM; read -r line; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        // Some file systems have no locks.
        let _ = lock.try_lock();
        match trial.process_group(watchdog.id().cast_signed()).spawn() {
            Ok(trial) => Ok(Self {
                trial,
                watchdog,
                lock,
            }),
            Err(error) => watchdog.wait().and(Err(error)),
        }
    }

    #[cfg(not(unix))]
    pub(crate) fn spawn(trial: &mut Command, _: File) -> io::Result<Self> {
        trial.spawn().map(|trial| Self { trial })
    }

    pub(crate) fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.trial.try_wait()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        #[cfg(unix)]
        {
            use rustix::process::{Pid, Signal, kill_process_group};
            let _ = kill_process_group(Pid::from_child(&self.watchdog), Signal::KILL);
            let _ = self.watchdog.wait();
            let _ = self.lock.unlock();
        }
        let _ = self.trial.kill();
        let _ = self.trial.wait();
    }
}

//! Shows on standard error how far a check has come, once it has taken a while.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::from_secs(1);
/// A terminal has one line that is rewritten, and a log gets a new one this often.
const LOG_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    total: usize,
    started: Instant,
    due: Instant,
    has_open_line: bool,
}

impl Progress {
    pub(super) fn new(total: usize) -> Self {
        let started = Instant::now();
        Self {
            total,
            started,
            due: started + FIRST_DELAY,
            has_open_line: false,
        }
    }

    pub(super) fn show(&mut self, done: usize) {
        if done == 0 || Instant::now() < self.due {
            return;
        }
        let left_s =
            self.started.elapsed().as_secs_f64() * (self.total - done) as f64 / done as f64;
        let line = format!(
            "candle-meter: checked {done} of {} gradients, about {left_s:.0} s left",
            self.total
        );
        self.has_open_line = io::stderr().is_terminal();
        let _ = match self.has_open_line {
            true => write!(io::stderr(), "\r{line}   "),
            false => {
                self.due = Instant::now() + LOG_PERIOD;
                writeln!(io::stderr(), "{line}")
            }
        };
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.has_open_line {
            let _ = writeln!(io::stderr());
        }
    }
}

//! Runs a program in a pseudo-terminal, and reads its screen as a terminal emulator does.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A terminal, and the program in it.
pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    keyboard: Box<dyn Write + Send>,
    child: Box<dyn Child + Send + Sync>,
    screen: Arc<Mutex<vt100::Parser>>,
    reader: Option<JoinHandle<()>>,
    /// Its settings before the program began.
    settings: String,
}

fn size([cols, rows]: [u16; 2]) -> PtySize {
    PtySize {
        rows,
        cols,
        ..PtySize::default()
    }
}

impl Terminal {
    /// The size is in columns and rows.
    pub fn start(
        program: impl AsRef<OsStr>,
        arguments: &[impl AsRef<OsStr>],
        [columns, rows]: [u16; 2],
    ) -> Result<Self> {
        let pair = native_pty_system().openpty(size([columns, rows]))?;
        let settings = format!("{:?}", pair.master.get_termios());
        let mut command = CommandBuilder::new(program);
        command.args(arguments);
        command.env("RUST_BACKTRACE", "0");
        let child = pair.slave.spawn_command(command)?;
        let (mut output, screen) = (
            pair.master.try_clone_reader()?,
            Arc::new(Mutex::new(vt100::Parser::new(rows, columns, 0))),
        );
        let (shared, mut bytes) = (Arc::clone(&screen), [0; 4096]);
        let reader = thread::spawn(move || {
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shared
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .process(&bytes[..count]);
            }
        });
        Ok(Self {
            keyboard: pair.master.take_writer()?,
            master: pair.master,
            child,
            screen,
            reader: Some(reader),
            settings,
        })
    }

    fn parser(&self) -> MutexGuard<'_, vt100::Parser> {
        self.screen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the screen shows.
    pub fn text(&self) -> String {
        let parser = self.parser();
        let rows = parser.screen().rows(0, parser.screen().size().1);
        rows.map(|row| row + "\n").collect()
    }

    /// Waits until the screen shows all the `words`, and returns it.
    pub fn wait_for(&self, words: &[&str]) -> Result<String> {
        let start = Instant::now();
        loop {
            let text = self.text();
            if words.iter().all(|word| text.contains(word)) {
                return Ok(text);
            }
            ensure!(start.elapsed() < TIMEOUT, "{words:?} never came:\n{text}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Types these bytes.
    pub fn press(&mut self, keys: &str) -> Result<()> {
        self.keyboard.write_all(keys.as_bytes())?;
        Ok(self.keyboard.flush()?)
    }

    /// Gives it so many columns and rows.
    pub fn resize(&self, [columns, rows]: [u16; 2]) -> Result<()> {
        self.parser().screen_mut().set_size(rows, columns);
        self.master.resize(size([columns, rows]))
    }

    /// That of the program.
    pub fn process_id(&self) -> Option<u32> {
        self.child.process_id()
    }

    /// Waits for the program to exit, and for all its output.
    pub fn exit_status(&mut self) -> Result<u32> {
        let status = self.child.wait()?.exit_code();
        self.reader.take().map(JoinHandle::join);
        Ok(status)
    }

    /// Whether it has its own screen, its cursor and its settings, as before the program began.
    pub fn is_restored(&self) -> bool {
        let parser = self.parser();
        let is_visible = !parser.screen().alternate_screen() && !parser.screen().hide_cursor();
        is_visible && format!("{:?}", self.master.get_termios()) == self.settings
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.reader.is_some() {
            let _ = self.child.kill();
        }
    }
}

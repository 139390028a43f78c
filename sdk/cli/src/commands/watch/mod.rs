//! `watch`: follows a run, and draws it in the terminal. `view` lays out a frame, from `charts` and `tables`.

mod charts;
mod tables;
mod terminal;
mod view;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use candle_meter_report::RunFollower;
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};

use self::view::{Controls, View};
use crate::error::Error;
use crate::output;

/// The time between two readings. It grows until reading takes at most a hundredth of the time.
const PERIODS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];
const WAIT_PER_WORK: u32 = 100;

#[derive(Args)]
pub(crate) struct Watch {
    /// A run folder. For a folder of runs, the newest run is followed
    #[arg(value_name = "RUN", default_value = "meter-runs")]
    path: PathBuf,
}

impl Watch {
    pub(crate) fn run(self) -> Result<(), Error> {
        let mut follower = RunFollower::new(&self.path);
        match io::stdout().is_terminal() {
            true => terminal::with_screen(|terminal| follow(terminal, follower)),
            false => output::write_text(None, &View::new(follower.poll()?).to_text()),
        }
    }
}

fn follow(terminal: &mut DefaultTerminal, mut follower: RunFollower) -> io::Result<()> {
    let (mut shown, mut controls) = (Err("Reading the run.".to_owned()), Controls::default());
    let (mut due, mut last_work) = (Instant::now(), Duration::ZERO);
    loop {
        terminal.draw(|frame| match &shown {
            Ok(view) => View::draw(view, frame.area(), frame.buffer_mut(), &mut controls),
            Err(message) => frame.render_widget(view::notice(message), frame.area()),
        })?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            let start = Instant::now();
            shown = (follower.poll().map(View::new))
                .map_err(|error| format!("Waiting for a run: {error}."));
            // One slow reading, such as the first, is a backlog and not the lasting cost.
            let work = std::mem::replace(&mut last_work, start.elapsed()).min(last_work);
            due = Instant::now() + (WAIT_PER_WORK * work).clamp(PERIODS[0], PERIODS[1]);
        } else if let Some(key) = event::read()?.as_key_press_event() {
            match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                code => controls.press(code),
            }
        }
    }
}

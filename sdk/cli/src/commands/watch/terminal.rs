//! Takes over the terminal, and restores it however the program ends.

use std::io;

use ratatui::DefaultTerminal;
use ratatui::crossterm::{cursor, execute};

use crate::error::Error;

/// The exit status after a signal, as a shell gives it for an interrupt.
const INTERRUPTED: i32 = 130;

/// Runs `work` on the alternate screen. ratatui's panic hook restores the terminal before the message is printed.
pub(super) fn with_screen(
    work: impl FnOnce(&mut DefaultTerminal) -> io::Result<()>,
) -> Result<(), Error> {
    // The handler exits by itself, because crossterm never returns from reading a terminal that has hung up.
    ctrlc::set_handler(|| {
        let _no_more_frames = io::stdout().lock();
        let _ = restore();
        std::process::exit(INTERRUPTED);
    })?;
    let outcome = ratatui::try_init().and_then(|mut terminal| work(&mut terminal));
    outcome.and(restore()).map_err(Error::Terminal)
}

fn restore() -> io::Result<()> {
    ratatui::try_restore().and(execute!(io::stdout(), cursor::Show))
}

#[cfg(all(test, unix))]
mod tests {
    use candle_meter_tests::terminal::Terminal;

    #[test]
    #[ignore = "the next test runs it in a terminal"]
    fn panics_while_it_draws() {
        let _ = super::with_screen(|terminal| {
            terminal.draw(|frame| frame.render_widget("a frame", frame.area()))?;
            panic!("on purpose");
        });
    }

    #[test]
    fn a_panic_restores_the_terminal_and_its_message_stays() {
        let arguments = ["--ignored", "--nocapture", "panics_while_it_draws"];
        let mut terminal =
            Terminal::start(std::env::current_exe().unwrap(), &arguments, [80, 60]).unwrap();
        assert_eq!(terminal.exit_status().unwrap(), 101);
        assert!(terminal.is_restored());
        assert!(terminal.text().contains("on purpose") && !terminal.text().contains("a frame"));
    }
}

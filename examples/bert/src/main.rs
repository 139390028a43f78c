//! Trains a BERT and prints where each step went.

mod process;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use bert_trainer::options::Options;
use bert_trainer::train::Trainer;
use clap::Parser;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    let options = Options::parse();
    // SAFETY: the program has only this thread so far.
    unsafe { process::set_threads(&options) };
    process::keep_freed_memory();
    match run(options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn run(options: Options) -> bert_trainer::Result<()> {
    let mut trainer = Trainer::new(options)?;
    ctrlc::set_handler(|| {
        // The first Ctrl-C lets the step finish; the second does not wait.
        if INTERRUPTED.swap(true, Ordering::Relaxed) {
            std::process::exit(130);
        }
    })?;
    trainer.run(&INTERRUPTED)
}

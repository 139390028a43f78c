//! `completions`: prints the completion script that clap generates for a shell.

use clap::{Args, Command};
use clap_complete::Shell;

use crate::error::Error;
use crate::output;

#[derive(Args)]
pub(crate) struct Completions {
    /// The shell to generate the script for
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, mut program: Command) -> Result<(), Error> {
        // clap_complete panics on a write error such as a closed pipe, so it writes to memory.
        let (name, mut script) = (program.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut program, name, &mut script);
        output::write(None, |writer| Ok(writer.write_all(&script)?))
    }
}

use clap::{Args, Command};
use clap_complete::Shell;

use crate::error::Error;
use crate::output::deliver;

#[derive(Args)]
pub(crate) struct Completions {
    /// The shell to write them for
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, mut program: Command) -> Result<(), Error> {
        // clap_complete panics if it cannot write, as into a closed pipe.
        let (name, mut script) = (program.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut program, name, &mut script);
        deliver(None, |output| Ok(output.write_all(&script)?))
    }
}

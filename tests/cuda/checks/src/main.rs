//! Checks of the meter on candle's CUDA backend.

mod advice;
mod caps;
mod chain;
mod driver;
mod gpu;
mod health;
mod limits;
mod memory;
mod operator_times;
mod operators;
mod pool;
mod predictions;
mod sensors;
mod simulated;
mod simulated_energy;
mod sizes;
mod stopwatch;
mod table;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::table::Table;

/// Checks candle-meter on a CUDA device.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    checks: Checks,
    /// Where the runs are kept
    #[arg(long)]
    out: PathBuf,
}

#[derive(Subcommand)]
enum Checks {
    /// Against the known timeline of the simulated driver
    Simulated,
    /// The same driver, in a build where only candle has its `cuda` feature
    HostClock,
    /// On a real GPU, which is only read from
    Gpu {
        /// Run small sizes and judge no figure, to see that the checks themselves work
        #[arg(long)]
        rehearse: bool,
        /// Run only the checks of these names
        only: Vec<String>,
    },
}

fn main() -> ExitCode {
    let Cli { checks, out } = Cli::parse();
    let mut table = Table::new(out, !matches!(checks, Checks::Gpu { rehearse: true, .. }));
    match checks {
        Checks::Simulated => {
            simulated_energy::run(&mut table);
            table.check("operators", operators::counts_are_the_launches);
            table.check("operator times", operator_times::are_the_devices);
            table.check(
                "custom times",
                operator_times::of_custom_operations_are_not_guessed,
            );
            table.check("account", memory::peaks_are_the_pools);
            table.check("account", memory::a_peak_is_in_its_own_part);
            table.check("out of memory", memory::running_out_names_the_layer);
            limits::run(&mut table);
            simulated::run(&mut table);
        }
        Checks::HostClock => {
            table.check("host clock", simulated::host_clock_is_declared);
            table.check("no uuid", simulated_energy::card_is_found_without_its_uuid);
        }
        Checks::Gpu { rehearse, only } => {
            table.select(only);
            sensors::run(&mut table, rehearse);
            gpu::run(&mut table, rehearse);
        }
    }
    table.close()
}

//! `plan`: chooses the blocks to recompute under a memory cap, for a recorded run or for a chain or
//! graph from a file.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use candle_meter_analysis::plan::Cap;
use candle_meter_predict::{Problem, Status};
use clap::{ArgGroup, Args, value_parser};
use indicatif::ProgressBar;

use crate::args::runs::open_run;
use crate::error::Error;
use crate::output::OutputArgs;

#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true)))]
pub(crate) struct Plan {
    /// A run folder. For a folder of runs, the newest run is used
    #[arg(group = "subject")]
    run: Option<PathBuf>,
    /// Plan for a chain of stages instead: a CSV file with the columns fwd_us, out_bytes and saved_bytes
    #[arg(long, group = "subject", value_name = "FILE")]
    chain: Option<PathBuf>,
    /// Plan for a graph instead: a JSON file of nodes and edges
    #[arg(long, group = "subject", value_name = "FILE")]
    graph: Option<PathBuf>,
    /// The memory limit: a size such as 8GiB, or a share of the peak without recomputation, such as 60%
    #[arg(long, value_name = "SIZE")]
    memory: Cap,
    /// Plan for this batch size instead of the run's
    #[arg(long, conflicts_with_all = ["chain", "graph"], value_parser = value_parser!(u64).range(1..=1 << 24))]
    batch: Option<u64>,
    /// Plan for this sequence length instead of the run's
    #[arg(long, conflicts_with_all = ["chain", "graph"], value_parser = value_parser!(u64).range(1..=1 << 24))]
    seq: Option<u64>,
    /// The chain to use, if the --chain file has several
    #[arg(long, conflicts_with_all = ["run", "graph"], value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
}

impl Plan {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        // The spinner shows only on a terminal.
        let spinner = ProgressBar::new_spinner().with_message("planning");
        spinner.enable_steady_tick(Duration::from_millis(100));
        let plan = match (&self.chain, &self.graph) {
            (Some(chain), _) => {
                Problem::read_chain(chain, self.model.as_deref())?.plan(self.memory)
            }
            (_, Some(graph)) => Problem::read_graph(graph)?.plan(self.memory),
            _ => {
                let run = spinner.suspend(|| open_run(&self.run.unwrap_or_default()))?;
                candle_meter_predict::Plan::for_run(run.first(), self.memory, self.batch, self.seq)?
            }
        };
        spinner.finish_and_clear();
        self.output.print(&plan)?;
        let is_infeasible = plan.solver_status == Status::Infeasible;
        Ok(ExitCode::from(u8::from(is_infeasible)))
    }
}

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use candle_meter_analysis::plan::Cap;
use candle_meter_predict::{Problem, Status};
use candle_meter_report::StoredRun;
use clap::{ArgGroup, Args, value_parser};
use indicatif::ProgressBar;

use crate::error::Error;
use crate::output::Output;

#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true)))]
pub(crate) struct Plan {
    /// A run folder, or a folder of runs, meaning its newest
    #[arg(group = "subject")]
    run: Option<PathBuf>,
    /// A CSV file of stages, with fwd_us, out_bytes and saved_bytes
    #[arg(long, group = "subject", value_name = "FILE")]
    chain: Option<PathBuf>,
    /// A JSON file of nodes and edges
    #[arg(long, group = "subject", value_name = "FILE")]
    graph: Option<PathBuf>,
    /// The cap: a size such as 8GiB, or a share of the unplanned peak such as 60%
    #[arg(long, value_name = "SIZE")]
    memory: Cap,
    /// Plan for this batch instead of the run's
    #[arg(long, conflicts_with_all = ["chain", "graph"], value_parser = value_parser!(u64).range(1..=1 << 24))]
    batch: Option<u64>,
    /// Which chain, if the file has several
    #[arg(long, conflicts_with_all = ["run", "graph"], value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    output: Output,
}

impl Plan {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        // It shows only on a terminal.
        let spinner = ProgressBar::new_spinner().with_message("planning");
        spinner.enable_steady_tick(Duration::from_millis(100));
        let plan = match (&self.chain, &self.graph) {
            (Some(chain), _) => {
                Problem::read_chain(chain, self.model.as_deref())?.plan(self.memory)
            }
            (_, Some(graph)) => Problem::read_graph(graph)?.plan(self.memory),
            _ => {
                let run = StoredRun::open(&self.run.unwrap_or_default())?;
                candle_meter_predict::Plan::for_run(run.first(), self.memory, self.batch)?
            }
        };
        spinner.finish_and_clear();
        self.output.deliver(&plan)?;
        Ok(ExitCode::from(u8::from(
            plan.solver_status == Status::Infeasible,
        )))
    }
}

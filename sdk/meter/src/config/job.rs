//! Detects this process's job and rank from the variables that launchers such as Slurm and torchrun
//! set.

use candle_meter_input::Variables;
use candle_meter_record::{Job, Restart};

use super::parse::EXPECTED_COUNT;
use super::{hydra, torchrun};
use crate::error::Error;

/// The variables that a launcher sets for each of its processes.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    ranks: &'static str,
    local_rank: Option<&'static str>,
    local_ranks: Option<&'static str>,
    /// The first of these that is set names the job. Together they tell its launches apart.
    ids: &'static [&'static str],
    /// These do not name the job, but also tell its launches apart.
    launch_keys: &'static [&'static str],
}

const TORCHRUN: &str = "torchrun";
const MPICH: &str = "mpich";

/// The innermost first: `srun` may start `torchrun`, and a batch script `mpirun`, which in turn
/// may use `srun` to start one proxy on each machine.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: TORCHRUN,
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: Some("LOCAL_RANK"),
        local_ranks: Some("LOCAL_WORLD_SIZE"),
        ids: &["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"],
        // Not MASTER_ADDR, which each node may spell in its own way, nor the restart count.
        launch_keys: &["MASTER_PORT"],
    },
    Launcher {
        name: "open-mpi",
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        ids: &["SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
        launch_keys: &[],
    },
    Launcher {
        name: MPICH,
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: Some("MPI_LOCALRANKID"),
        local_ranks: Some("MPI_LOCALNRANKS"),
        ids: &["SLURM_JOB_ID"],
        launch_keys: &[],
    },
    // Not SLURM_NTASKS, which a batch script has too, though it is one process.
    Launcher {
        name: "slurm",
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: Some("SLURM_LOCALID"),
        local_ranks: None,
        ids: &["SLURM_JOB_ID"],
        launch_keys: &["SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
    // After `srun`, which may set these too.
    Launcher {
        name: "pmi",
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: None,
        local_ranks: None,
        ids: &["SLURM_JOB_ID"],
        launch_keys: &[],
    },
];

/// torchrun's id for a job that was given none.
const NO_ID: &str = "none";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct JobSettings {
    pub(crate) job: Job,
    /// Values that are the same for all ranks, and usually differ from one launch to the next.
    pub(crate) launch: Vec<String>,
    pub(crate) restart: Option<Restart>,
    local_ranks: Option<u32>,
    /// The program's rank and number of ranks, which win over a launcher's.
    pub(crate) chosen: Option<(u32, u32)>,
}

impl JobSettings {
    pub(super) fn apply_variables(&mut self, variables: &Variables<'_>) -> Result<(), Error> {
        let chosen_id = variables.text("CANDLE_METER_JOB").or(self.job.id.take());
        if !LAUNCHERS
            .iter()
            .any(|launcher| self.read_launcher(launcher, variables).is_some())
        {
            self.job.id = variables.text("SLURM_JOB_ID");
        }
        if chosen_id.is_some() {
            // With a job name of the user's own, the processes may come from several launches.
            (self.job.id, self.launch) = (chosen_id, Vec::new());
        }

        let launched = (self.job.rank, self.job.ranks);
        let (mut rank, mut ranks) = self.chosen.unwrap_or(launched);
        let count = |text: &str| text.parse().ok();
        variables.read("CANDLE_METER_RANK", EXPECTED_COUNT, count, &mut rank)?;
        variables.read("CANDLE_METER_RANKS", EXPECTED_COUNT, count, &mut ranks)?;
        if rank >= ranks {
            let expected =
                format!("below the number of ranks (CANDLE_METER_RANKS), which is {ranks}");
            return Err(Error::expected("the rank", rank, &expected));
        }
        if (rank, ranks) != launched {
            (self.job.rank, self.job.ranks) = (rank, ranks);
            (self.job.launcher, self.job.local_rank, self.local_ranks) = (None, None, None);
        }
        Ok(())
    }

    /// At most this many of the job's processes are on this machine.
    pub(crate) fn max_local_ranks(&self) -> u32 {
        self.local_ranks.unwrap_or(self.job.ranks)
    }

    /// Takes the job from this launcher's variables, or returns `None` if they are not set. A name
    /// such as `RANK` may also mean something else, so values that make no sense are not an error.
    fn read_launcher(&mut self, launcher: &Launcher, variables: &Variables<'_>) -> Option<()> {
        let number = |name| variables.text(name)?.trim().parse::<u32>().ok();
        let ranks = number(launcher.ranks)?;
        let rank = number(launcher.rank).filter(|&rank| rank < ranks)?;
        let local_rank = launcher.local_rank.and_then(number);
        // Other launchers set MPICH's rank and size too.
        if launcher.name == MPICH && local_rank.is_none() {
            return None;
        }
        let set = |names: &'static [&str]| names.iter().filter_map(|name| variables.text(name));
        self.job = Job {
            id: set(launcher.ids).find(|id| id != NO_ID),
            launcher: Some(launcher.name.to_owned()),
            rank,
            ranks,
            local_rank,
        };
        self.launch = set(launcher.ids).chain(set(launcher.launch_keys)).collect();
        match launcher.name {
            MPICH => self.launch.extend(hydra::control_address()),
            TORCHRUN => {
                self.launch.extend(torchrun::attempt_keys(variables));
                self.restart = torchrun::restart(variables);
            }
            _ => {}
        }
        self.local_ranks = launcher.local_ranks.and_then(number);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SBATCH: &str = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8";
    const SRUN: &str =
        "SLURM_JOB_ID=77 SLURM_STEP_ID=1 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 \
        OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=prterun-a-1@1";
    const ELASTIC: &str = "RANK=9 WORLD_SIZE=16 LOCAL_RANK=2 TORCHELASTIC_RUN_ID=none";
    const HYDRA: &str = "PMI_RANK=6 PMI_SIZE=32 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4";
    const PMI: &str = "PMI_RANK=5 PMI_SIZE=8";

    fn settings(environment: &[&str]) -> Result<JobSettings, Error> {
        let pairs = environment.iter().flat_map(|part| part.split_whitespace());
        let pairs: Vec<_> = pairs.filter_map(|pair| pair.split_once('=')).collect();
        let lookup = |name: &str| Some(pairs.iter().find(|(key, _)| *key == name)?.1.into());
        let mut settings = JobSettings::default();
        settings.apply_variables(&Variables(&lookup))?;
        Ok(settings)
    }

    fn detect(environment: &[&str]) -> Result<String, Error> {
        let Job {
            id,
            launcher,
            rank,
            ranks,
            local_rank,
        } = settings(environment)?.job;
        let [id, launcher] = [id, launcher].map(|text| text.unwrap_or("-".into()));
        Ok(format!("{launcher} {id} {rank}/{ranks} {local_rank:?}"))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let by_hand = "CANDLE_METER_RANK=1 CANDLE_METER_RANKS=2 CANDLE_METER_JOB=mine";
        for (environment, expected) in [
            (&[][..], "- - 0/1 None"),
            (&["RANK=8"], "- - 0/1 None"),
            (&[SBATCH], "- 77 0/1 None"),
            (&[SRUN], "slurm 77 5/8 Some(1)"),
            (&[MPIRUN], "open-mpi prterun-a-1@1 3/4 Some(1)"),
            (&[SBATCH, MPIRUN], "open-mpi 77 3/4 Some(1)"),
            (&[ELASTIC], "torchrun - 9/16 Some(2)"),
            (&[SRUN, ELASTIC], "torchrun 77 9/16 Some(2)"),
            (&[HYDRA], "mpich - 6/32 Some(2)"),
            (&[SBATCH, HYDRA], "mpich 77 6/32 Some(2)"),
            (&[SRUN, HYDRA], "mpich 77 6/32 Some(2)"),
            (&[SRUN, PMI], "slurm 77 5/8 Some(1)"),
            (&[PMI], "pmi - 5/8 None"),
            (&[SRUN, by_hand], "- mine 1/2 None"),
        ] {
            assert_eq!(detect(environment).unwrap(), expected);
        }
    }

    #[test]
    fn nodes_with_different_restart_counts_are_one_launch() {
        let launch = |more| settings(&[ELASTIC, more]).unwrap().launch;
        let healthy = launch("MASTER_PORT=1 TORCHELASTIC_RESTART_COUNT=0");
        assert_eq!(
            healthy,
            launch("MASTER_PORT=1 TORCHELASTIC_RESTART_COUNT=2")
        );
        assert_ne!(
            healthy,
            launch("MASTER_PORT=2 TORCHELASTIC_RESTART_COUNT=0")
        );
    }

    #[test]
    fn on_one_machine_each_attempt_of_each_torchrun_is_a_launch() {
        let launch = |file: &str| {
            let more = format!("GROUP_WORLD_SIZE=1 TORCHELASTIC_ERROR_FILE=/tmp/{file}/error.json");
            settings(&[ELASTIC, &more]).unwrap().launch
        };
        assert_eq!(launch("a/attempt_0/0"), launch("a/attempt_0/1"));
        assert_ne!(launch("a/attempt_0/0"), launch("a/attempt_1/0"));
        assert_ne!(launch("a/attempt_0/0"), launch("b/attempt_0/0"));
    }

    #[test]
    fn a_restart_is_timed_by_the_folder_that_torchrun_made_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("error.json").into_os_string();
        let lookup = |name: &str| match name {
            "TORCHELASTIC_RESTART_COUNT" => Some("2".into()),
            "TORCHELASTIC_ERROR_FILE" => Some(file.clone()),
            _ => None,
        };
        let at = folder.path().metadata().unwrap().modified().unwrap();
        assert_eq!(
            torchrun::restart(&Variables(&lookup)),
            Some(Restart { count: 2, at })
        );
    }

    #[test]
    fn a_rank_outside_its_job_is_refused() {
        let message = detect(&["CANDLE_METER_RANK=1"]).unwrap_err().to_string();
        assert!(message.contains("CANDLE_METER_RANKS"), "{message}");
    }
}

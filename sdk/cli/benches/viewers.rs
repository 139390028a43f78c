//! What `watch` and `runs` cost: `cargo bench -p candle-meter-cli --bench viewers`. It needs Linux.

#[cfg(not(target_os = "linux"))]
fn main() {
    println!("SKIPPED: it reads /proc");
}

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    linux::live(&scratch.path().join("live"))?;
    linux::long(&scratch.path().join("long"))?;
    linux::many(&scratch.path().join("many"))
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs;
    use std::path::Path;
    use std::process::Command;
    use std::time::{Duration, Instant};

    use anyhow::{Context, Result, ensure};
    use candle_meter::Meter;
    use candle_meter_record::find_run_files;
    use candle_meter_tests::invented::write_long_run;
    use candle_meter_tests::models::{Stack, bert};
    use candle_meter_tests::terminal::Terminal;
    use candle_meter_tests::{judge, median};

    const PROGRAM: &str = env!("CARGO_BIN_EXE_candle-meter");
    const WATCHED: Duration = Duration::from_secs(15);

    fn watch(folder: &Path) -> Result<Terminal> {
        Terminal::start(PROGRAM, &["watch".as_ref(), folder], [160, 50])
    }

    fn train_bert(folder: &Path, goes_on: impl Fn(usize) -> bool) -> Result<()> {
        let mut trainer = bert("--batch 4")?;
        let meter = Meter::builder("bert")
            .dir(folder)
            .vars(&trainer.variables)
            .total_steps(100_000)
            .quiet(true)
            .start()?;
        for _ in (0..).take_while(|&index| goes_on(index)) {
            let (step, batch) = (meter.step(), trainer.batches.draw()?);
            step.samples(4).loss(trainer.learn_from(&batch)?);
        }
        Ok(meter.finish().map(drop)?)
    }

    /// The share of a core that `watch` takes while the tiny BERT trains.
    pub(crate) fn live(folder: &Path) -> Result<()> {
        let (terminal, start) = (watch(folder)?, Instant::now());
        train_bert(folder, |_| start.elapsed() < WATCHED)?;
        terminal.wait_for(&["FINISHED", "matmul"])?;
        let mut cpu_s = 0.0;
        for thread in fs::read_dir(format!(
            "/proc/{}/task",
            terminal.process_id().context("it has gone")?
        ))? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            cpu_s += times.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9;
        }
        judge(
            "watch, on a live run",
            100.0 * cpu_s / start.elapsed().as_secs_f64(),
            "%",
            2.0,
        );
        Ok(())
    }

    /// The time until a month on a GPU is on the screen.
    pub(crate) fn long(folder: &Path) -> Result<()> {
        write_long_run(folder, 1_000_000, 200)?;
        let open = |_| {
            let start = Instant::now();
            watch(folder)?.wait_for(&["step 1000000 of"])?;
            Ok(start.elapsed().as_secs_f64())
        };
        let megabytes = find_run_files(folder)?[0].metadata()?.len() / 1_000_000;
        judge(
            &format!("watch opens a million steps, in {megabytes} MB"),
            median((0..5).map(open).collect::<Result<Vec<_>>>()?),
            "s",
            2.0,
        );
        Ok(())
    }

    /// Each folder has 1,000 copies of one real run of 50 steps.
    pub(crate) fn many(folder: &Path) -> Result<()> {
        let [mlp, tiny] = ["mlp", "bert"].map(|name| folder.join(name));
        let mut stack = Stack::new(4, (16, 64), &candle_core::Device::Cpu)?;
        let meter = Meter::builder("mlp")
            .dir(&mlp)
            .vars(&stack.variables)
            .quiet(true)
            .start()?;
        for _ in 0..50 {
            meter.step().samples(16).loss(stack.train().map(|()| 1.0)?);
        }
        meter.finish()?;
        train_bert(&tiny, |index| index < 50)?;
        for (name, folder) in [("an MLP", mlp), ("the tiny BERT", tiny)] {
            let file = &find_run_files(&folder)?[0];
            for copy in (1..1000).map(|number| folder.join(number.to_string())) {
                fs::create_dir(&copy)?;
                fs::copy(file, copy.join("rank-0.jsonl"))?;
            }
            let list = |_| {
                let start = Instant::now();
                let output = Command::new(PROGRAM).arg("runs").arg(&folder).output()?;
                ensure!(
                    output.stdout.split(|&byte| byte == b'\n').count() > 1000,
                    "runs are missing"
                );
                Ok(start.elapsed().as_secs_f64())
            };
            let what = format!(
                "runs lists 1,000 of {name}, of {} kB each",
                file.metadata()?.len() / 1000
            );
            judge(
                &what,
                median((0..3).map(list).collect::<Result<Vec<_>>>()?),
                "s",
                2.0,
            );
        }
        Ok(())
    }
}

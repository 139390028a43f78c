//! `docs/sinks.md`

use candle_core::Result;

fn closure() -> Result<()> {
    use candle_meter::Meter;
    use candle_meter::sink::Event;

    let meter = Meter::builder("bert")
        .sink(|event: Event| match event {
            Event::Step(step) => println!("step {}: loss {:?}", step.index, step.loss),
            Event::Finding(finding) => println!("{finding}"),
            Event::End(summary) => println!("{}", summary.verdict),
            _ => {}
        })
        .start()?;
    Ok(())
}

fn implementation() -> Result<()> {
    use std::fs::File;
    use std::io::{BufWriter, Write};

    use candle_meter::sink::Event;
    use candle_meter::{Meter, Sink};

    struct LayerLog(BufWriter<File>);

    impl Sink for LayerLog {
        fn handle(&mut self, event: Event) {
            let Event::Step(step) = event else { return };
            for layer in &step.layers {
                let line = format!("{}\t{}\t{}", step.index, layer.path, layer.forward_ms);
                if let Err(error) = writeln!(self.0, "{line}") {
                    eprintln!("cannot write layers.tsv: {error}");
                }
            }
        }
    }

    let log = LayerLog(BufWriter::new(File::create("layers.tsv")?));
    let meter = Meter::builder("bert").sink(log).start()?;
    Ok(())
}

fn read_summary() -> std::result::Result<(), Box<dyn std::error::Error>> {
    use candle_meter::{FindingCode, Summary};

    let summary: Summary = serde_json::from_str(&std::fs::read_to_string("summary.json")?)?;
    if let Some(median) = summary.training.step_ms.median {
        println!("the median step takes {median:.1} ms");
    }
    if let Some(layer) = summary.layer("bert.encoder.layer.0") {
        println!("the first block takes {:.1} ms", layer.total_ms);
    }
    if let Some(finding) = summary.finding(FindingCode::GradientCut) {
        println!("{}", finding.message);
    }
    Ok(())
}

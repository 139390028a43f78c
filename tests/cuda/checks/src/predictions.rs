//! Predicts larger steps and other models from one short run, and compares with a stopwatch on real ones.

use std::fmt::Write;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use candle_meter::Meter;
use candle_meter_predict::Predictor;
use candle_meter_report::StoredRun;
use candle_meter_tests::prediction_errors::Errors;
use candle_meter_tests::small_models::{self, grown, predict, train};

use crate::pool::Pool;
use crate::sizes::Sizes;
use crate::table::Table;

pub(crate) fn run(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    let mut raw = "model,batch,seq,mode,ms\n".to_owned();
    for (mode, scales) in [("reads", &[32, 8, 1][..]), ("queued", &[32, 8])] {
        let _pool = (mode == "held")
            .then(|| Pool::of(device)?.held())
            .transpose()?;
        for &scale in scales {
            let mut larger = Errors::default();
            for model in small_models::all() {
                let mut run = |shape @ [batch, seq]: [usize; 2]| {
                    let folder = table.folder(&format!("{mode}/{}-{batch}-{seq}", model.name));
                    let meter = Meter::builder(model.name).dir(&folder).quiet(true);
                    let read = |loss: &Tensor| {
                        if mode == "queued" {
                            Ok(())
                        } else {
                            loss.to_scalar::<f32>().map(drop)
                        }
                    };
                    let ms = train(model.name, shape, device, meter, read)?;
                    writeln!(raw, "{},{batch},{seq},{mode},{ms}", model.name)?;
                    anyhow::Ok((ms, StoredRun::open(&folder)?))
                };
                let shape = [scale * model.shape[0], model.shape[1]];
                let (mut predictor, (ms, stored)) =
                    (Predictor::default(), match run(shape) { Ok(x) => x, Err(e) => { table.note(format_args!("{} {e}", model.name)); continue } });
                predictor.learn_run(&stored)?;
                let mut line = format!("{mode} {} {shape:?} {ms:.2} ms", model.name);
                for shape in grown(shape).filter(|_| mode != "held") {
                    let Ok((ms, _)) = run(shape) else { continue };
                    let error = larger.add(predict(&predictor, None, shape)?, ms);
                    write!(line, "; {shape:?} {ms:.2} ms {error:+.0}%")?;
                }
                table.note(line);
                table.save("small-models.csv", &raw)?;
            }
            table.note(format_args!("at 4 times the batch or sequence: {larger}"));
        }
    }
    Ok(())
}

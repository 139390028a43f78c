//! Predicts larger steps and other models from one short run, and compares with a stopwatch on real ones.

use std::fmt::Write;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_meter::Meter;
use candle_meter_predict::Predictor;
use candle_meter_report::StoredRun;
use candle_meter_tests::prediction_errors::Errors;
use candle_meter_tests::small_models::{self, grown, predict, train};

use crate::sizes::Sizes;
use crate::table::Table;

pub(crate) fn run(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    if sizes.small_model_scales.is_empty() {
        table.note("skipped, as each of its runs takes a second");
        return Ok(());
    }
    let (models, mut raw) = (small_models::all(), "model,batch,seq,ms\n".to_owned());
    let [mut all_larger, mut all_other] = <[Errors; 2]>::default();
    for &scale in &sizes.small_model_scales {
        let (mut runs, mut larger, mut other) = (Vec::new(), Errors::default(), Errors::default());
        for model in &models {
            let mut run = |shape @ [batch, seq]: [usize; 2]| {
                let folder = table.folder(&format!("{}-{batch}-{seq}", model.name));
                let meter = Meter::builder(model.name).dir(&folder).quiet(true);
                let ms = train(model.name, shape, device, meter).context(model.name)?;
                writeln!(raw, "{},{batch},{seq},{ms}", model.name)?;
                anyhow::Ok((ms, StoredRun::open(&folder)?))
            };
            let shape = [scale * model.shape[0], model.shape[1]];
            let (mut predictor, (ms, stored)) = (Predictor::default(), run(shape)?);
            predictor.learn_run(&stored)?;
            for shape in grown(shape) {
                larger.add(predict(&predictor, None, shape)?, run(shape)?.0);
            }
            runs.push((model, shape, ms, predictor));
        }
        for (model, shape, ms, _) in runs.iter().filter(|run| run.0.description.is_some()) {
            for (.., predictor) in runs.iter().filter(|run| run.0.name != model.name) {
                other.add(predict(predictor, model.description, *shape)?, *ms);
            }
        }
        table.note(format_args!(
            "at {scale} times their batch, 4 times larger: {larger}"
        ));
        table.note(format_args!(
            "at {scale} times their batch, from another model: {other}"
        ));
        all_larger.extend(larger);
        all_other.extend(other);
    }
    for (what, errors) in [
        ("4 times larger", all_larger),
        ("from another model", all_other),
    ] {
        table.expect(errors.coverage() >= 0.85, format_args!("{what}: {errors}"));
    }
    table.save("small-models.csv", &raw)
}

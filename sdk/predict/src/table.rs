//! Reads and writes CSV tables of operators, convolutions or whole steps, for `predict --table` and
//! `--timings`.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use candle_meter_analysis::{Device, Dtype, Gpus, cell};
use candle_meter_input::{Error, Row, Sheet, in_file, invalid, require};
use candle_meter_record::Estimate;
use rustc_hash::FxHashMap;

use serde_json::{Map, Value};

use crate::case::{Case, Subject, Timing};
use crate::network::{
    Activation, Architecture, Framework, Head, Optimizer, Pass, Transformer, Workload,
};
use crate::operator::{Family, Operator};
use crate::time_model::TimeModels;

const PREDICTION_COLUMNS: [&str; 3] = ["predicted_ms", "low_ms", "high_ms"];

/// A CSV file with one [`Case`] in each row.
pub struct Table {
    path: Box<Path>,
    sheet: Sheet,
    cases: Vec<Case>,
}

impl Table {
    /// Reads a table. `framework` is the default for rows that name none.
    pub fn read(path: &Path, gpus: &Gpus, framework: Framework) -> Result<Self, Error> {
        in_file(path, || {
            let is_header = |has: &dyn Fn(&str) -> bool| {
                has("gpu") && ["op", "hidden", "c_in"].into_iter().any(has)
            };
            let sheet = Sheet::read(path, is_header, "gpu and op, or gpu and hidden")?;
            let mut devices = FxHashMap::<String, Arc<Device>>::default();
            let cases = sheet.each(|row| {
                let name = row.required("gpu")?;
                if !devices.contains_key(name) {
                    devices.insert(name.to_owned(), gpus.find(name)?.into());
                }
                let device = devices[name].clone();
                let dtype = row.name("dtype")?.unwrap_or(Dtype::F32);
                device.check(dtype)?;
                let framework = row.name("framework")?.unwrap_or(framework);
                let subject = if sheet.has("op") {
                    operator(row, dtype)?
                } else if sheet.has("hidden") {
                    step(row, dtype, framework)?
                } else {
                    convolution(row, dtype)?
                };
                Ok(Case {
                    device,
                    framework,
                    subject,
                })
            })?;
            Ok(Self {
                path: path.into(),
                sheet,
                cases,
            })
        })
    }

    /// The rows that have a time in the column `ms`.
    pub fn timings(&self) -> Result<Vec<Timing>, Error> {
        in_file(&self.path, || {
            let measures = self
                .sheet
                .each(|row| Ok((row.positive("ms")?, row.is_yes("suspect"))))?;
            let timing = |(case, (ms, is_suspect)): (&Case, (Option<f64>, bool))| {
                Some(Timing {
                    case: case.clone(),
                    ms: ms?,
                    is_suspect,
                })
            };
            let timings: Vec<_> = self.cases.iter().zip(measures).filter_map(timing).collect();
            require!(
                !timings.is_empty(),
                "it has no measured times, which belong in a column `ms`"
            );
            Ok(timings)
        })
    }

    /// Predicts each row's time in milliseconds.
    pub fn predict(&self, time_models: &mut TimeModels<'_>) -> Result<Vec<Estimate>, Error> {
        let mut cases = self.cases.iter();
        let mut next =
            || time_models.predict(cases.next().ok_or_else(|| invalid!("it has no case"))?);
        in_file(&self.path, || self.sheet.each(|_| next()))
    }

    /// Writes the table as CSV with a prediction in each row, which replaces any that the row had.
    pub fn write_csv(&self, predictions: &[Estimate], output: &mut dyn Write) -> csv::Result<()> {
        let mut table = csv::Writer::from_writer(output);
        let text = |text: &str| {
            text.parse::<f64>()
                .map_or_else(|_| cell::spreadsheet(text), |_| text.to_owned())
        };
        let header = self.input_cells(&self.sheet.header).map(text);
        table.write_record(header.chain(PREDICTION_COLUMNS.map(String::from)))?;
        for (record, prediction) in self.sheet.records.iter().zip(predictions) {
            let predicted = rounded(prediction).map(|ms| ms.to_string());
            table.write_record(self.input_cells(record).map(text).chain(predicted))?;
        }
        Ok(table.flush()?)
    }

    /// The same table as JSON, with an object for each row.
    pub fn to_json(&self, predictions: &[Estimate]) -> Value {
        let value = |text: &str| match text.parse() {
            _ if text.is_empty() => Value::Null,
            Ok(number) => Value::Number(number),
            Err(_) => text.into(),
        };
        let object = |(record, prediction)| -> Map<_, _> {
            let names = self
                .input_cells(&self.sheet.header)
                .chain(PREDICTION_COLUMNS);
            let predicted = rounded(prediction).map(Value::from);
            let values = self.input_cells(record).map(value).chain(predicted);
            names.map(String::from).zip(values).collect()
        };
        let rows = self.sheet.records.iter().zip(predictions);
        rows.map(object).collect()
    }

    /// The cells of a row, without those of an earlier prediction.
    fn input_cells<'a>(&'a self, record: &'a csv::StringRecord) -> impl Iterator<Item = &'a str> {
        let replaced = PREDICTION_COLUMNS.map(|name| self.sheet.index(name));
        let indices =
            (0..self.sheet.header.len()).filter(move |&index| !replaced.contains(&Some(index)));
        indices.map(|index| record.get(index).unwrap_or_default())
    }
}

/// The estimate and its bounds, rounded to six digits.
fn rounded(estimate: &Estimate) -> [f64; 3] {
    [estimate.value, estimate.low, estimate.high]
        .map(|ms| format!("{ms:.5e}").parse().unwrap_or(ms))
}

fn operator(row: &Row<'_>, dtype: Dtype) -> Result<Subject, Error> {
    let family: Family = row.required("op")?.parse()?;
    let b = row.size("b")?.unwrap_or(1.0);
    let (m, n) = (row.required_size("m")?, row.required_size("n")?);
    let operator = match family.is_product() {
        true => Operator::product(family, dtype, [b, m, row.required_size("k")?, n]),
        false => Operator::elementwise(family, dtype, [b * m, n]),
    };
    operator.check().map(|()| Subject::Operator(operator))
}

fn convolution(row: &Row<'_>, dtype: Dtype) -> Result<Subject, Error> {
    let [batch, inputs, outputs, kernel, size] =
        ["batch", "c_in", "c_out", "kernel", "size"].map(|column| row.required_size(column));
    let kernel = kernel?;
    let stride = row.size("stride")?.unwrap_or(1.0);
    let padding = row.size("padding")?.unwrap_or(0.0);
    let side = ((size? + 2.0 * padding - kernel) / stride).floor() + 1.0;
    require!(
        stride >= 1.0 && side >= 1.0,
        "its kernel and stride do not fit its size"
    );
    let (m, k) = (batch? * side * side, inputs? * kernel * kernel);
    let operator = Operator::product(Family::Conv, dtype, [1.0, m, k, outputs?]);
    operator.check().map(|()| Subject::Operator(operator))
}

fn step(row: &Row<'_>, dtype: Dtype, framework: Framework) -> Result<Subject, Error> {
    let architecture: Architecture = row.required("family")?.parse()?;
    let (hidden, heads) = (row.required_size("hidden")?, row.required_size("heads")?);
    let dropout = row.number("dropout")?.is_some_and(|rate| rate > 0.0);
    let model = Transformer {
        architecture,
        layers: row.required_size("layers")?,
        hidden,
        heads,
        key_heads: row.size("kv_heads")?.unwrap_or(heads),
        head_size: None,
        word_size: None,
        ffn: row.size("ffn")?.unwrap_or(4.0 * hidden),
        vocab: row.required_size("vocab")?,
        positions: None,
        activation: row
            .name("activation")?
            .unwrap_or(Activation::default_for(architecture)),
        dropout,
        attention_dropout: dropout
            && !matches!(architecture, Architecture::Opt | Architecture::Llama),
        head: row.name("head")?.unwrap_or(match architecture {
            Architecture::Bert => Head::MaskedLm,
            _ => Head::Lm,
        }),
        labels: 2.0,
    };
    let workload = Workload {
        batch: row.required_size("batch")?,
        seq: row.required_size("seq")?,
        dtype,
        framework,
        pass: row.name("timed")?.unwrap_or(Pass::Step),
        optimizer: row.name("optimizer")?.unwrap_or(Optimizer::None),
    };
    model.check()?;
    workload.check()?;
    Ok(Subject::Step(model, workload))
}

/// Writes candle's operators with their times, as a table that can be read again.
pub fn write_timings(
    device: &str,
    timings: &[(Operator, f64)],
    output: &mut dyn Write,
) -> csv::Result<()> {
    let mut table = csv::Writer::from_writer(output);
    table.write_record(["gpu", "framework", "op", "dtype", "b", "m", "k", "n", "ms"])?;
    for (operator, ms) in timings {
        let Operator { family, dtype, .. } = operator;
        let [b, m, k, n] = operator.sizes().map(|size| size as u64);
        table.serialize((device, Framework::Candle, family, dtype, b, m, k, n, ms))?;
    }
    Ok(table.flush()?)
}

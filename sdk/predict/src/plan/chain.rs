//! Reads a chain of stages from a CSV file, for `plan --chain`.

use std::collections::BTreeMap;
use std::path::Path;

use candle_meter_input::{Error, Sheet, excerpt, in_file, invalid, plain, require, unknown};

use super::problem::{Problem, Stage};

const COLUMNS: [&str; 3] = ["fwd_us", "out_bytes", "saved_bytes"];

/// One stage as the file gives it.
#[derive(Clone, Copy)]
pub(super) struct ChainRow {
    pub(super) forward_us: f64,
    pub(super) out_bytes: u64,
    pub(super) saved_bytes: u64,
}

impl Problem {
    /// Reads a chain. A file that has several needs the name of a `model`.
    pub fn read_chain(path: &Path, model: Option<&str>) -> Result<Self, Error> {
        in_file(path, || {
            let is_header = |has: &dyn Fn(&str) -> bool| COLUMNS.into_iter().all(has);
            let sheet = Sheet::read(path, is_header, &COLUMNS.join(", "))?;
            let models = read_models(&sheet)?;
            require!(
                model.is_none() || sheet.has("model"),
                "it has no column `model` for --model to choose by"
            );
            let mut rows = Vec::new();
            for (expected, (&stage, &row)) in choose(&models, model)?.iter().enumerate() {
                require!(
                    stage == expected,
                    "it has no stage {expected}. Stages count from 0, which is the input"
                );
                rows.push(row);
            }
            Self::from_chain(&rows).checked()
        })
    }

    /// The first row is the input, and each later one is a stage.
    pub(super) fn from_chain(rows: &[ChainRow]) -> Self {
        let stage = |(index, pair): (usize, &[ChainRow])| Stage {
            cost: pair[1].forward_us,
            saved_bytes: pair[1].saved_bytes,
            pair_bytes: pair[0].out_bytes + pair[1].out_bytes,
            outputs: vec![(index + 1, pair[1].out_bytes)],
            is_recomputable: true,
            nodes: vec![index + 1],
        };
        Self {
            input_bytes: rows.first().map_or(0, |input| input.out_bytes),
            stages: rows.windows(2).enumerate().map(stage).collect(),
            is_graph: false,
            node_count: rows.len(),
        }
    }
}

/// The rows of each model in the file, by their stage.
fn read_models(sheet: &Sheet) -> Result<BTreeMap<String, BTreeMap<usize, ChainRow>>, Error> {
    let mut models = BTreeMap::<_, BTreeMap<_, _>>::new();
    let mut name = String::new();
    sheet.each(|row| {
        // A spreadsheet's merged cell has the name in its first row only.
        name = row.text("model").map_or(name.clone(), str::to_lowercase);
        let stages = models.entry(name.clone()).or_default();
        let stage = match sheet.has("stage") {
            true => row.required_size("stage")? as usize,
            false => stages.len(),
        };
        let forward_us = row.measure("fwd_us")?;
        let parsed = ChainRow {
            forward_us: forward_us.ok_or_else(|| invalid!("it has no fwd_us"))?,
            out_bytes: row.required_size("out_bytes")? as u64,
            saved_bytes: row.required_size("saved_bytes")? as u64,
        };
        let is_new = stages.insert(stage, parsed).is_none();
        require!(is_new, "stage {stage} is given twice");
        Ok(())
    })?;
    Ok(models)
}

/// The model named `wanted`, or else the file's only one.
fn choose<'a, T>(models: &'a BTreeMap<String, T>, wanted: Option<&str>) -> Result<&'a T, Error> {
    let Some(wanted) = wanted else {
        let names: Vec<_> = models.keys().take(10).map(|name| excerpt(name)).collect();
        require!(
            models.len() <= 1,
            "it has several models, such as {names:?}: choose one with --model"
        );
        let only = models.values().next();
        return only.ok_or_else(|| invalid!("it has no stages"));
    };
    let found = models.iter().find(|(name, _)| plain(name) == plain(wanted));
    let known = models.keys().map(|name| (&**name, plain(name)));
    let (_, model) = found.ok_or_else(|| unknown("model", (wanted, &plain(wanted)), known, ""))?;
    Ok(model)
}

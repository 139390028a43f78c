//! A chain of stages, from a table.

use std::collections::BTreeMap;
use std::path::Path;

use candle_meter_input::{Error, Sheet, excerpt, in_file, invalid, plain, require, unknown};

use super::stages::{Problem, Stage};

const COLUMNS: [&str; 3] = ["fwd_us", "out_bytes", "saved_bytes"];

#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) forward_us: f64,
    pub(super) out_bytes: u64,
    pub(super) saved_bytes: u64,
}

impl Problem {
    /// Reads a chain. A file that has several needs the name of a `model`.
    pub fn read_chain(path: &Path, model: Option<&str>) -> Result<Self, Error> {
        in_file(path, || {
            let sheet = Sheet::read(
                path,
                |has| COLUMNS.into_iter().all(has),
                &COLUMNS.join(", "),
            )?;
            let (mut models, mut name) = (
                BTreeMap::<String, BTreeMap<usize, Link>>::new(),
                String::new(),
            );
            sheet.each(|row| {
                // A spreadsheet's merged cell has the name in its first row only.
                name = row.text("model").map_or(name.clone(), str::to_lowercase);
                let links = models.entry(name.clone()).or_default();
                let stage = match sheet.has("stage") {
                    true => row.required_size("stage")? as usize,
                    false => links.len(),
                };
                let link = Link {
                    forward_us: row
                        .measure("fwd_us")?
                        .ok_or_else(|| invalid!("it has no fwd_us"))?,
                    out_bytes: row.required_size("out_bytes")? as u64,
                    saved_bytes: row.required_size("saved_bytes")? as u64,
                };
                require!(
                    links.insert(stage, link).is_none(),
                    "stage {stage} is given twice"
                );
                Ok(())
            })?;
            require!(
                model.is_none() || sheet.has("model"),
                "it has no column `model` for --model to choose by"
            );
            let links = choose(&models, model)?;
            if let Some((missing, _)) = (0..)
                .zip(links.keys())
                .find(|(place, stage)| place != *stage)
            {
                return Err(invalid!(
                    "it has no stage {missing}. Stages count from 0, which is the input"
                ));
            }
            Self::of_chain(&links.values().copied().collect::<Vec<_>>()).checked()
        })
    }

    /// The first link is the input.
    pub(super) fn of_chain(links: &[Link]) -> Self {
        let stage = |(index, pair): (usize, &[Link])| Stage {
            cost: pair[1].forward_us,
            saved_bytes: pair[1].saved_bytes,
            pair_bytes: pair[0].out_bytes + pair[1].out_bytes,
            outputs: vec![(index + 1, pair[1].out_bytes)],
            is_recomputable: true,
            nodes: vec![index + 1],
        };
        Self {
            input_bytes: links.first().map_or(0, |input| input.out_bytes),
            stages: links.windows(2).enumerate().map(stage).collect(),
            counts_flops: false,
            nodes: links.len(),
        }
    }
}

fn choose<'a, T>(models: &'a BTreeMap<String, T>, wanted: Option<&str>) -> Result<&'a T, Error> {
    let Some(wanted) = wanted else {
        let names: Vec<_> = models.keys().take(10).map(|name| excerpt(name)).collect();
        require!(
            models.len() <= 1,
            "it has several models, such as {names:?}: choose one with --model"
        );
        return models
            .values()
            .next()
            .ok_or_else(|| invalid!("it has no stages"));
    };
    let found = models.iter().find(|(name, _)| plain(name) == plain(wanted));
    let known = models.keys().map(|name| (&**name, plain(name)));
    Ok(found
        .ok_or_else(|| unknown("model", (wanted, &plain(wanted)), known, ""))?
        .1)
}

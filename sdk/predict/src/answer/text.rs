//! A prediction in a terminal.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{cell, paragraph};
use candle_meter_record::RESERVED_KIND;

use super::{LayerPrediction, Memory, Prediction};
use crate::Optimizer;

const MAX_LINES: usize = 15;
const NAME_WIDTH: usize = 48;

impl Display for Prediction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            batch,
            seq,
            dtype,
            framework,
            optimizer,
            ..
        } = *self;
        let seq = if seq > 1 {
            format!(", sequence {seq}")
        } else {
            String::new()
        };
        let work = match optimizer {
            _ if self.forward_only => "forward only".to_owned(),
            Optimizer::None => "no optimizer".to_owned(),
            optimizer => optimizer.to_string(),
        };
        let (model, device, parameters) = (
            &self.model,
            &self.device,
            cell::count(Some(self.parameters as f64)),
        );
        paragraph(
            f,
            &format!(
                "{model} ({parameters} parameters) on {device}: batch {batch}{seq}, {dtype}, {work}, {framework}"
            ),
        )?;

        writeln!(f, "\nPredicted, with 90% intervals")?;
        writeln!(
            f,
            "step    {}",
            cell::estimate(self.step_ms, |ms| cell::duration(ms / 1e3))
        )?;
        for (name, steps, seconds) in [
            ("epoch", self.epoch_steps, self.epoch_s),
            ("run", self.run_steps, self.run_s),
        ] {
            if let Some((steps, seconds)) = steps.zip(seconds) {
                writeln!(
                    f,
                    "{name:<7} {}, for {steps} steps",
                    cell::estimate(seconds, cell::duration)
                )?;
            }
        }
        if let Some(joules) = self.energy_j {
            writeln!(
                f,
                "energy  {}",
                cell::estimate(joules, |joules| cell::metric(Some(joules), "J"))
            )?;
        }
        write_memory(f, &self.memory)?;
        write_layers(f, &self.layers, self.step_ms.value)?;

        writeln!(f)?;
        self.basis
            .iter()
            .try_for_each(|basis| paragraph(f, &format!("It rests on {basis}.")))?;
        self.extrapolations
            .iter()
            .try_for_each(|reach| paragraph(f, &format!("It extrapolates: {reach}.")))
    }
}

fn write_memory(f: &mut Formatter<'_>, memory: &Memory) -> fmt::Result {
    let bytes = |bytes| cell::bytes(Some(bytes));
    let verdict = match memory.fits {
        Some(true) => format!(", which fits in {}", cell::bytes(memory.available_bytes)),
        Some(false) => format!(
            ", which DOES NOT FIT in {}",
            cell::bytes(memory.available_bytes)
        ),
        None => String::new(),
    };
    writeln!(f, "memory  {}{verdict}", bytes(memory.peak_bytes))?;
    let parts = [
        (memory.parameter_bytes, "weights"),
        (memory.gradient_bytes, "gradients"),
        (memory.optimizer_bytes, "optimizer"),
        (memory.activation_bytes, "activations"),
        (memory.transient_bytes, "transient"),
    ];
    let parts = parts
        .into_iter()
        .filter(|(size, _)| *size > 0)
        .map(|(size, name)| format!("{} {name}", bytes(size)));
    writeln!(f, "        {}", parts.collect::<Vec<_>>().join(", "))
}

/// Layers that differ only in a number share a line.
fn write_layers(f: &mut Formatter<'_>, layers: &[LayerPrediction], step_ms: f64) -> fmt::Result {
    let mut lines = BTreeMap::<String, (u64, [f64; 2], bool)>::new();
    for layer in layers {
        let parts: Vec<_> = layer.path.split('.').collect();
        let folded = parts.iter().zip(0..).map(|(part, index)| {
            if index > 0 && part.parse::<u64>().is_ok() {
                "*"
            } else {
                part
            }
        });
        let (count, [forward, backward], is_a_part) = lines
            .entry(folded.collect::<Vec<_>>().join("."))
            .or_default();
        (*count, *forward, *backward) = (
            count.saturating_add(layer.count),
            *forward + layer.forward_ms,
            *backward + layer.backward_ms,
        );
        *is_a_part = layer.kind == RESERVED_KIND && layer.backward_ms == 0.0;
    }
    let total =
        |(_, (_, [forward, backward], _)): &(String, (u64, [f64; 2], bool))| forward + backward;
    let mut lines: Vec<_> = lines.into_iter().collect();
    lines.sort_by(|a, b| total(b).total_cmp(&total(a)));

    writeln!(
        f,
        "\n{:NAME_WIDTH$} {:>6} {:>9} {:>9} {:>9}",
        "Layers' own time, ms per step", "share", "forward", "backward", "total"
    )?;
    for line @ (path, (count, times, is_a_part)) in lines.iter().take(MAX_LINES) {
        let name = cell::name(
            &if *count > 1 {
                format!("{path} ×{count}")
            } else {
                path.clone()
            },
            NAME_WIDTH,
        );
        let [forward, backward] = times.map(|ms| {
            if *is_a_part {
                String::new()
            } else {
                cell::millis(Some(ms))
            }
        });
        let (share, total) = (
            cell::share(total(line), step_ms),
            cell::millis(Some(total(line))),
        );
        writeln!(f, "{name} {share:>6} {forward:>9} {backward:>9} {total:>9}")?;
    }
    if lines.len() > MAX_LINES {
        writeln!(
            f,
            "and {} cheaper lines, which the JSON has",
            lines.len() - MAX_LINES
        )?;
    }
    Ok(())
}

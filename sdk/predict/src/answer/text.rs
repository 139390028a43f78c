//! Prints a [`Prediction`] as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{cell, paragraph};
use candle_meter_record::RESERVED_KIND;

use super::memory::Memory;
use super::prediction::{LayerPrediction, Prediction};
use crate::network::Optimizer;

const MAX_LINES: usize = 15;
const NAME_WIDTH: usize = 48;

impl Display for Prediction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        paragraph(f, &self.heading())?;
        writeln!(f, "\nPredicted, with 90% intervals")?;
        let step = cell::estimate(self.step_ms, |ms| cell::duration(ms / 1e3));
        writeln!(f, "step    {step}")?;
        for (name, steps, seconds) in [
            ("epoch", self.epoch_steps, self.epoch_s),
            ("run", self.run_steps, self.run_s),
        ] {
            if let Some((steps, seconds)) = steps.zip(seconds) {
                let time = cell::estimate(seconds, cell::duration);
                writeln!(f, "{name:<7} {time}, for {steps} steps")?;
            }
        }
        if let Some(joules) = self.energy_j {
            let energy = cell::estimate(joules, |joules| cell::metric(Some(joules), "J"));
            writeln!(f, "energy  {energy}")?;
        }
        if let Some(usd) = self.cost_usd {
            writeln!(
                f,
                "cost    {}",
                cell::estimate(usd, |usd| cell::usd(Some(usd)))
            )?;
        }
        write_memory(f, &self.memory)?;
        write_layers(f, &self.layers, self.step_ms.value)?;

        writeln!(f)?;
        for basis in &self.basis {
            paragraph(f, &format!("Based on {basis}."))?;
        }
        for extrapolation in &self.extrapolations {
            paragraph(f, &format!("Extrapolation: {extrapolation}."))?;
        }
        Ok(())
    }
}

impl Prediction {
    fn heading(&self) -> String {
        let parameters = cell::count(Some(self.parameters as f64));
        let seq = match self.seq {
            0 | 1 => String::new(),
            seq => format!(", sequence {seq}"),
        };
        let work = match self.optimizer {
            _ if self.forward_only => "forward only".to_owned(),
            Optimizer::None => "no optimizer".to_owned(),
            optimizer => optimizer.to_string(),
        };
        format!(
            "{} ({parameters} parameters) on {}: batch {}{seq}, {}, {work}, {}",
            self.model, self.device, self.batch, self.dtype, self.framework
        )
    }
}

fn write_memory(f: &mut Formatter<'_>, memory: &Memory) -> fmt::Result {
    let available = cell::bytes(memory.available_bytes);
    let verdict = match memory.fits {
        Some(true) => format!(", which fits in {available}"),
        Some(false) => format!(", which DOES NOT FIT in {available}"),
        None => String::new(),
    };
    let peak = cell::bytes(Some(memory.peak_bytes));
    writeln!(f, "memory  {peak}{verdict}")?;
    let parts = [
        (memory.parameter_bytes, "weights"),
        (memory.gradient_bytes, "gradients"),
        (memory.optimizer_bytes, "optimizer"),
        (memory.other_bytes, "other"),
        (memory.activation_bytes, "activations"),
        (memory.transient_bytes, "transient"),
    ];
    let parts: Vec<_> = parts
        .into_iter()
        .filter(|(bytes, _)| *bytes > 0)
        .map(|(bytes, name)| format!("{} {name}", cell::bytes(Some(bytes))))
        .collect();
    writeln!(f, "        {}", parts.join(", "))
}

/// One line of the table: the layers whose paths differ only in an index.
#[derive(Default)]
struct LayerGroup {
    count: u64,
    forward_ms: f64,
    backward_ms: f64,
    /// Whether it is a part of the step, such as the optimizer, which has only a total time.
    is_step_part: bool,
}

impl LayerGroup {
    fn total_ms(&self) -> f64 {
        self.forward_ms + self.backward_ms
    }
}

/// Groups layers under paths such as `blocks.*.mlp`, the slowest group first.
fn group_layers(layers: &[LayerPrediction]) -> Vec<(String, LayerGroup)> {
    let mut groups = BTreeMap::<String, LayerGroup>::new();
    for layer in layers {
        let mut names: Vec<_> = layer.path.split('.').collect();
        for name in names.iter_mut().skip(1) {
            if name.parse::<u64>().is_ok() {
                *name = "*";
            }
        }
        let group = groups.entry(names.join(".")).or_default();
        group.count = group.count.saturating_add(layer.count);
        group.forward_ms += layer.forward_ms;
        group.backward_ms += layer.backward_ms;
        group.is_step_part = layer.kind == RESERVED_KIND && layer.backward_ms == 0.0;
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|(_, a), (_, b)| b.total_ms().total_cmp(&a.total_ms()));
    groups
}

fn write_layers(f: &mut Formatter<'_>, layers: &[LayerPrediction], step_ms: f64) -> fmt::Result {
    writeln!(
        f,
        "\n{:NAME_WIDTH$} {:>6} {:>9} {:>9} {:>9}",
        "Layers' own time, ms per step", "share", "forward", "backward", "total"
    )?;
    let groups = group_layers(layers);
    for (path, group) in groups.iter().take(MAX_LINES) {
        let name = match group.count {
            0 | 1 => cell::name(path, NAME_WIDTH),
            count => cell::name(&format!("{path} ×{count}"), NAME_WIDTH),
        };
        let [forward, backward] = match group.is_step_part {
            true => [String::new(), String::new()],
            false => [group.forward_ms, group.backward_ms].map(|ms| cell::millis(Some(ms))),
        };
        let share = cell::share(group.total_ms(), step_ms);
        let total = cell::millis(Some(group.total_ms()));
        writeln!(f, "{name} {share:>6} {forward:>9} {backward:>9} {total:>9}")?;
    }
    if groups.len() > MAX_LINES {
        let hidden = groups.len() - MAX_LINES;
        writeln!(f, "and {hidden} faster rows, which --format json lists")?;
    }
    Ok(())
}

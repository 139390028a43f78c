//! Converts a run's summary to a row with codecarbon's columns.

use std::time::Duration;

use candle_meter_analysis::{Component, Summary};
use candle_meter_record::{FindingCode, Hardware, JOULES_PER_KWH, Run, Scope, StoredJob};
use jiff::tz::TimeZone;

const GIB: f64 = (1_u64 << 30) as f64;

/// One run in codecarbon's columns. What is unknown is an empty cell.
pub struct Row {
    pub(super) run_id: String,
    pub(super) duration_s: f64,
    /// For a whole job's row, the ids of the other ranks, which may have rows of their own.
    pub(super) other_ranks: Vec<String>,
    pub(super) cells: [(&'static str, Cell); 38],
}

#[derive(Clone)]
pub(super) enum Cell {
    Text(Option<String>),
    Number(Option<f64>),
}

impl Row {
    /// The row of one process. As in codecarbon, the timestamp is the run's end in local time, and
    /// each power and energy includes the PUE.
    pub fn new(run: &Run, summary: &Summary) -> Self {
        use Cell::{Number, Text};
        use Hardware::{Cpu, Gpu, Ram};

        let (energy, emissions) = (&summary.energy, &summary.emissions);
        let components = || energy.components.iter();
        let parts = |hardware| components().filter(move |part| part.hardware == hardware);
        // Hardware that the run did not use drew nothing. Hardware that could not be read is
        // unknown.
        let uses_a_gpu = run.device != "cpu"
            || parts(Gpu).next().is_some()
            || summary.finding(FindingCode::NoGpuEnergy).is_some();
        let sum = |hardware, figure: fn(&Component) -> Option<f64>| {
            let is_used = hardware != Gpu || uses_a_gpu;
            let known = parts(hardware).filter_map(figure).reduce(|a, b| a + b);
            Some(known.or((!is_used).then_some(0.0))? * emissions.pue?)
        };
        let watts = |hardware| Number(sum(hardware, |part| part.power_avg_w));
        let kwh = |hardware| Number(sum(hardware, |part| Some(part.joules? / JOULES_PER_KWH)));
        let total_kwh = energy
            .total_j
            .zip(emissions.pue)
            .map(|(joules, pue)| joules * pue / JOULES_PER_KWH);

        let gpus: Vec<_> = parts(Gpu).filter_map(|part| part.gpu.as_ref()).collect();
        let gpu_model = gpus.first().and_then(|gpu| gpu.model.as_ref());
        let gpu_load: Option<f64> = gpus.iter().map(|gpu| gpu.utilization_percent).sum();
        let (memory, resident) = (run.host.memory_bytes, energy.resident_bytes);
        let place = emissions.place.clone().unwrap_or_default();
        let (region, cloud_region) = match place.cloud {
            Some(_) => (None, place.region),
            None => (place.region, None),
        };
        let on_cloud = if place.cloud.is_some() { "Y" } else { "N" };
        let mode = match parts(Cpu).any(|part| part.scope == Scope::Device) {
            true => "machine",
            false => "process",
        };
        let text = |text: &str| Text(Some(text.to_owned()));
        let gib = |bytes: Option<u64>| Number(bytes.map(|bytes| bytes as f64 / GIB));
        let ram_share = |(used, all): (u64, u64)| 100.0 * used as f64 / all as f64;
        #[rustfmt::skip]
        let cells = [
            ("timestamp", Text(local_end(run, summary))),
            ("project_name", text(run.project.as_ref().unwrap_or(&run.name))),
            ("run_id", text(&run.id)),
            ("experiment_id", Text(None)),
            ("duration", Number(Some(summary.duration_s))),
            ("emissions", Number(emissions.kg_co2e)),
            ("emissions_rate", Number(emissions.kg_co2e.map(|kg| kg / summary.duration_s))),
            ("cpu_power", watts(Cpu)),
            ("gpu_power", watts(Gpu)),
            ("ram_power", watts(Ram)),
            ("cpu_energy", kwh(Cpu)),
            ("gpu_energy", kwh(Gpu)),
            ("ram_energy", kwh(Ram)),
            ("energy_consumed", Number(total_kwh)),
            ("water_consumed", Number(None)),
            ("country_name", text(&place.country)),
            ("country_iso_code", text(&place.country_code)),
            ("region", Text(region)),
            ("cloud_provider", Text(place.cloud)),
            ("cloud_region", Text(cloud_region)),
            ("os", text(&format!("{}-{}", run.host.os, run.host.arch))),
            ("python_version", Text(None)),
            ("codecarbon_version", text(&format!("candle-meter {}", run.build.meter))),
            ("cpu_count", Number(run.host.cpu_limit())),
            ("cpu_model", Text(run.host.cpu.clone())),
            ("gpu_count", Number(Some(gpus.len() as f64))),
            ("gpu_model", Text(gpu_model.map(|model| format!("{} x {model}", gpus.len())))),
            ("longitude", Number(None)),
            ("latitude", Number(None)),
            ("ram_total_size", gib(memory)),
            ("tracking_mode", text(mode)),
            ("cpu_utilization_percent", Number(energy.cpu_utilization_percent)),
            ("gpu_utilization_percent", Number(gpu_load.map(|sum| sum / gpus.len() as f64))),
            ("ram_utilization_percent", Number(resident.zip(memory).map(ram_share))),
            ("ram_used_gb", gib(resident)),
            ("on_cloud", text(on_cloud)),
            ("pue", Number(emissions.pue)),
            ("wue", Number(None)),
        ];
        Self {
            run_id: run.id.clone(),
            duration_s: summary.duration_s,
            other_ranks: Vec::new(),
            cells,
        }
    }

    /// One row for all ranks of a job. `summary` is their merged summary.
    pub fn of_job(job: &impl StoredJob, summary: &Summary) -> Self {
        Self {
            other_ranks: job.other_run_ids(),
            ..Self::new(job.first_header(), summary)
        }
    }

    pub(super) fn has_column(&self, column: &str) -> bool {
        self.cells
            .iter()
            .any(|(name, _)| *name == normalize_column(column))
    }

    /// The cell under `column`, which is empty if that is not one of ours.
    pub(super) fn cell(&self, column: &str, decimal_mark: &str) -> String {
        let column = normalize_column(column);
        let cell = self.cells.iter().find(|(name, _)| *name == column);
        match cell.map(|(_, cell)| cell) {
            Some(Cell::Number(Some(number))) if number.is_finite() => {
                number.to_string().replace('.', decimal_mark)
            }
            Some(Cell::Text(Some(text))) => candle_meter_analysis::cell::spreadsheet(text),
            _ => String::new(),
        }
    }
}

/// A column's name as codecarbon writes it.
pub(super) fn normalize_column(column: &str) -> String {
    column.to_lowercase().replace([' ', '-'], "_")
}

fn local_end(run: &Run, summary: &Summary) -> Option<String> {
    let end = run
        .started
        .checked_add(Duration::try_from_secs_f64(summary.duration_s).ok()?);
    let end = TimeZone::system().to_datetime(end.ok()?);
    Some(end.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

//! `doctor`: tries the GPU driver, the energy sensors and the collector as a run would, and says
//! how to fix those that fail.

use std::fmt::{self, Display};
use std::time::Duration;

use candle_meter_analysis::cell;
use candle_meter_energy::{Driver, GpuChoice, Sampler, SamplerEvent, SensorChoice};
use candle_meter_input::Variables;
use candle_meter_otlp::{Config, ExportOptions};
use candle_meter_record::{Basis, Reading, Secrets, Sensor, clock};
use clap::Args;
use serde::Serialize;
use strum::AsRefStr;

use crate::error::Error;
use crate::output::OutputArgs;

/// Long enough for a GPU's energy counter to update several times.
const SAMPLING: Duration = Duration::from_millis(600);
/// The width of the last column, which wraps.
const TEXT_COLUMNS: usize = 75;

#[derive(Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Diagnosis {
    version: &'static str,
    platform: String,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    found: String,
    advice: Option<String>,
}

#[derive(AsRefStr, Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Status {
    Ok,
    /// A run gets a value, but a less accurate one.
    Limited,
    Missing,
    /// It is turned off or not configured, so it was not tried.
    Skipped,
}

impl Doctor {
    pub(crate) fn run(self) -> Result<(), Error> {
        let (mut choice, mut is_on) = (SensorChoice::default(), true);
        choice.gpus = GpuChoice::InUse;
        Variables::PROCESS.switch("CANDLE_METER_ENERGY", &mut is_on)?;
        choice.apply_variables(&Variables::PROCESS)?;
        let mut checks = vec![check_driver(&mut choice)];
        if choice.gpus == GpuChoice::InUse {
            choice.gpus = GpuChoice::Exactly(Vec::new());
        }
        if is_on {
            checks.extend(check_sensors(choice)?);
        } else {
            let found = "CANDLE_METER_ENERGY is off";
            checks.push(Check::new("energy", Status::Skipped, found));
        }
        checks.extend(check_collector());
        self.output.print(&Diagnosis {
            version: env!("CARGO_PKG_VERSION"),
            platform: format!("{} on {}", std::env::consts::OS, std::env::consts::ARCH),
            checks,
        })
    }
}

/// Checks NVIDIA's driver. It also selects every GPU in `choice`, unless the user has chosen some.
fn check_driver(choice: &mut SensorChoice) -> Check {
    let driver = match Driver::find(choice.nvml_library.as_deref()) {
        Ok(driver) => driver,
        Err(error) => {
            return Check::new("driver", Status::Missing, error).with_advice(
                "Only an NVIDIA GPU needs it. Install NVIDIA's driver, and start a container \
                 with `--gpus all` and `utility` in NVIDIA_DRIVER_CAPABILITIES.",
            );
        }
    };
    let unknown = || "unknown".to_owned();
    let found = format!(
        "version {}, for CUDA up to {}. GPUs: {}",
        driver.version.unwrap_or_else(unknown),
        (driver.cuda).map_or_else(unknown, |[major, minor]| format!("{major}.{minor}")),
        driver.uuids.len()
    );
    if driver.uuids.is_empty() {
        return Check::new("driver", Status::Missing, found)
            .with_advice("Request a GPU from your job scheduler or container runtime.");
    }
    if choice.gpus == GpuChoice::InUse {
        choice.gpus = GpuChoice::Exactly(driver.uuids);
    }
    Check::new("driver", Status::Ok, found)
        .with_advice("To time layers on the GPU itself, build with candle-meter's `cuda` feature.")
}

/// Samples briefly, and checks each energy sensor by its first reading.
fn check_sensors(choice: SensorChoice) -> Result<Vec<Check>, Error> {
    let sampler = Sampler::start(choice, clock::now()).map_err(Error::Sensors)?;
    clock::sleep(SAMPLING);
    let (mut sensors, mut readings, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    for event in sampler.stop() {
        match event {
            SamplerEvent::Sensor(sensor) => sensors.push(sensor),
            SamplerEvent::Window(window) if readings.is_empty() => readings = window.readings,
            SamplerEvent::Window(_) => {}
            SamplerEvent::SensorWarning(warning) => warnings.push(warning),
        }
    }
    warnings.dedup();
    let readings = readings.into_iter().chain(std::iter::repeat(None));
    let mut checks = Vec::new();
    for (sensor, reading) in sensors.into_iter().zip(readings) {
        checks.push(check_sensor(sensor, reading));
    }
    for warning in &warnings {
        checks.push(Check::new(
            warning.code().as_ref(),
            Status::Limited,
            warning,
        ));
    }
    Ok(checks)
}

fn check_sensor(sensor: Sensor, reading: Option<Reading>) -> Check {
    let method = sensor.method;
    let (status, found) = match (reading, sensor.basis) {
        (None, _) => (Status::Missing, format!("no reading from {method}")),
        (_, Basis::Modelled) => (Status::Limited, format!("modelled at {method}")),
        (Some(reading), _) if reading.integrated => (
            Status::Ok,
            format!("measured by {method}, as the integral of its power"),
        ),
        _ => (Status::Ok, format!("measured by {method}")),
    };
    let model = sensor.model.map(|model| model + ": ").unwrap_or_default();
    Check {
        advice: sensor.hint,
        ..Check::new(&format!("{} energy", sensor.name), status, model + &found)
    }
}

/// Checks the collector that the `OTEL_*` variables name. Without them, nothing is contacted.
fn check_collector() -> Vec<Check> {
    let (config, mistakes) =
        Config::read(ExportOptions::default(), &|name| std::env::var(name).ok());
    let mistakes = mistakes.iter().map(|mistake| match mistake.is_fatal() {
        true => Check::new("collector", Status::Missing, mistake),
        false => Check::new("collector", Status::Limited, mistake),
    });
    let answers = config.iter().flat_map(candle_meter_otlp::check);
    let answers = answers.map(|answer| match answer {
        Ok(accepted) => Check::new("collector", Status::Ok, accepted),
        Err(problem) => Check::new("collector", Status::Missing, problem).with_advice(
            "Check that the collector is running, and that OTEL_EXPORTER_OTLP_PROTOCOL matches its \
             port: usually http/protobuf for 4318, and grpc for 4317.",
        ),
    });
    let mut checks: Vec<_> = mistakes.chain(answers).collect();
    if checks.is_empty() {
        checks.push(
            Check::new("collector", Status::Skipped, "no export is set up").with_advice(
                "To export, set OTEL_EXPORTER_OTLP_ENDPOINT and build with the feature `otlp`.",
            ),
        );
    }
    checks
}

impl Check {
    /// Users paste the output into bug reports, so credentials are redacted.
    fn new(name: &str, status: Status, found: impl Display) -> Self {
        Self {
            name: name.to_owned(),
            status,
            found: Secrets::of_this_process().hide(&found.to_string()),
            advice: None,
        }
    }

    fn with_advice(self, advice: &str) -> Self {
        let advice = Some(advice.to_owned());
        Self { advice, ..self }
    }
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "candle-meter {}, {}\n", self.version, self.platform)?;
        for check in &self.checks {
            let mut label = format!("{:<9}{}", check.status.as_ref(), check.name);
            for text in std::iter::once(&check.found).chain(&check.advice) {
                for line in textwrap::wrap(&cell::printable(text), TEXT_COLUMNS) {
                    writeln!(f, "{:24} {line}", std::mem::take(&mut label))?;
                }
            }
        }
        Ok(())
    }
}

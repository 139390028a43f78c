//! The name, kind, unit and description of every metric. `hw.*` and `process.*` follow
//! OpenTelemetry's semantic conventions.

use self::Kind::{Counter, Gauge, Histogram, UpDownCounter};

/// The histogram's bounds, from a millisecond to ten minutes. Each is about a third above the last.
#[rustfmt::skip]
pub(crate) const BUCKETS_S: [f64; 40] = [
    0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.013, 0.018, 0.024, 0.032, 0.042, 0.056, 0.075,
    0.1, 0.13, 0.18, 0.24, 0.32, 0.42, 0.56, 0.75, 1.0, 1.3, 1.8, 2.4, 3.2, 4.2, 5.6, 7.5,
    10.0, 13.0, 18.0, 24.0, 32.0, 45.0, 60.0, 90.0, 150.0, 300.0, 600.0,
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Counter,
    UpDownCounter,
    Gauge,
    Histogram,
}

impl Kind {
    /// Whether its values are running totals, which can also be sent as deltas.
    pub(crate) fn is_cumulative(self) -> bool {
        matches!(self, Counter | Histogram)
    }
}

pub(crate) struct Instrument {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    /// Empty for a plain number, because Prometheus appends the unit to the name, and `1` as
    /// `_ratio`.
    pub(crate) unit: &'static str,
    pub(crate) description: &'static str,
}

macro_rules! instruments {
    ($($constant:ident: $kind:ident $name:literal $unit:literal $description:literal,)*) => {$(
        pub(super) const $constant: &Instrument = &Instrument {
            name: $name,
            kind: $kind,
            unit: $unit,
            description: $description,
        };
    )*};
}

instruments! {
    ACTIVE: Gauge "candle_meter.run.active" "" "1 while the process runs, and 0 once it has ended",
    FAILED: Gauge "candle_meter.run.failed" "" "1 if it ended in a panic, or without a call of finish",
    ELAPSED: Gauge "candle_meter.run.elapsed" "s" "Time since the start",
    INTERVAL: Gauge "candle_meter.run.export_interval" "s" "The longest time between exports",
    SILENT_AFTER: Gauge "candle_meter.run.silent_after" "s" "The Unix time by which a live process has sent again",
    STEPS_DONE: Gauge "candle_meter.run.steps_done" "" "Training steps, with those before a resume",
    STEPS_PLANNED: Gauge "candle_meter.run.steps_planned" "" "The run's planned length",
    FINDING: Gauge "candle_meter.finding" "" "1 from when a finding is known",

    REMAINING: Gauge "candle_meter.forecast.remaining" "s" "The predicted time to the last step",
    FINAL_ENERGY: Gauge "candle_meter.forecast.energy" "J" "The run's predicted energy",
    FINAL_EMISSIONS: Gauge "candle_meter.forecast.emissions" "g" "The run's predicted CO2e",
    FINAL_COST: Gauge "candle_meter.forecast.cost_usd" "" "The run's predicted cost, in US dollars",
    STEP_ERROR: Gauge "candle_meter.forecast.step_error" "1" "The mean error of predicted steps",

    STEP_DURATION: Histogram "candle_meter.step.duration" "s" "A step, with the wait before it",
    STEP_TIME: Counter "candle_meter.step.time" "s" "Time in each part of the steps",
    DETAILED_STEPS: Counter "candle_meter.step.detailed" "" "Steps that the layers' times cover",
    SLOW_STEPS: Counter "candle_meter.step.slow" "" "Steps that were unusually slow",
    LAYER_TIME: Counter "candle_meter.layer.time" "s" "A layer's own time in detailed steps",
    OPERATOR_STEPS: Counter "candle_meter.operator.steps" "" "Steps that the operators' times cover",
    OPERATOR_TIME: Counter "candle_meter.operator.time" "s" "An operator's time in detailed steps",
    GRADIENT_NORM: Gauge "candle_meter.layer.gradient_norm" "" "The L2 norm of the gradient of a layer's own variables",
    WEIGHT_NORM: Gauge "candle_meter.layer.weight_norm" "" "The L2 norm of a layer's own variables",
    UPDATE_RATIO: Gauge "candle_meter.layer.update_ratio" "" "The L2 norm of their change in one update, relative to their own",
    SAMPLES: Counter "candle_meter.samples" "" "Samples processed",
    TOKENS: Counter "candle_meter.tokens" "" "Tokens processed",
    LOSS: Gauge "candle_meter.loss" "" "The latest finite loss",
    BAD_LOSSES: Counter "candle_meter.loss.not_finite" "" "Steps whose loss was NaN or infinite",
    VALUE: Gauge "candle_meter.value" "" "The latest of a number that the program records",

    ENERGY: Counter "hw.energy" "J" "Energy, without the PUE",
    POWER: Gauge "hw.power" "W" "Mean power since the last export",
    EMISSIONS: Counter "candle_meter.emissions" "g" "CO2e, with the PUE",
    COST: Counter "candle_meter.cost_usd" "" "US dollars for a machine's rent, or for electricity",
    GPU_UTILIZATION: Gauge "hw.gpu.utilization" "1" "The share of time with a kernel running",
    GPU_MEMORY: UpDownCounter "hw.gpu.memory.usage" "By" "Memory in use, by all processes",
    GPU_MEMORY_LIMIT: UpDownCounter "hw.gpu.memory.limit" "By" "Installed memory",
    TEMPERATURE: Gauge "hw.temperature" "Cel" "The die's temperature",
    GPU_SM_CLOCK: Gauge "candle_meter.gpu.sm_clock" "Hz" "The multiprocessors' clock",
    GPU_MEMORY_CLOCK: Gauge "candle_meter.gpu.memory_clock" "Hz" "The memory's clock",
    GPU_POWER_LIMIT: Gauge "candle_meter.gpu.power_limit" "W" "The power limit in force",
    GPU_THROTTLED: Counter "candle_meter.gpu.throttled" "s" "Time with its clocks held down",
    PROCESS_CPU: Counter "process.cpu.time" "s" "Processor time, on all threads",
    PROCESS_MEMORY: UpDownCounter "process.memory.usage" "By" "Resident memory",

    OVERHEAD: Counter "candle_meter.overhead" "s" "What the meter cost each thread",
    DROPPED: Counter "candle_meter.dropped" "" "What was lost on its way to the file or here",
    SKIPPED: Counter "candle_meter.traces.skipped" "" "Detailed steps over the budget for spans",
}

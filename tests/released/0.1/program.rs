//! Uses the API of release 0.1, to check that it still compiles. It is never run.
//!
//! Only the uses that the user docs of 0.1 show are promised to keep working. See `../README.md`.

#![allow(dead_code, reason = "that it compiles is the check")]

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use candle_core::backprop::GradStore;
use candle_core::{Device, Module, ModuleT, Result, Tensor};
use candle_meter::summary::*;
use candle_meter::*;
use candle_nn::{Linear, Optimizer, SGD, VarMap};

struct Block(Linear);

#[instrument_layer(name = "block", kind = "dense", span, crate = ::candle_meter)]
impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        layer("linear", || self.0.forward(x))
    }
}

#[rustfmt::skip]
fn builder(device: &Device, vars: &VarMap) -> MeterBuilder {
    let second = Duration::from_secs(1);
    Meter::builder("name").device(device).vars(vars).enabled(true).quiet(true).dir("dir")
        .detail(Detail::Auto).detail(Detail::All).detail(Detail::Every(2))
        .total_steps(1_usize).first_step(1_i32).warmup_steps(1_u64).tag("key", 1).predictor("file")
        .fail_on(["all"]).memory("60%").rank(0, 2).job("id")
        .machine("name").usd_per_hour(1).usd_per_kwh(0.5).prices("file")
        .energy(true).country("FR").region("usa:texas").intensity(1).intensity_file("file").pue(1.2)
        .idle_baseline(second).emissions_csv("file").project("name").gpus(["GPU-1"]).cpu_tdp(65)
        .sample_period(second).nvml_lib("file").powercap_dir("dir")
}

#[cfg(feature = "otlp")]
#[rustfmt::skip]
fn exporting(builder: MeterBuilder) -> MeterBuilder {
    builder.export(true).otlp_endpoint("url").spans_per_second(1)
        .tracer_provider(&opentelemetry::global::tracer_provider())
        .meter_provider(&opentelemetry_sdk::metrics::SdkMeterProvider::default())
}

fn training(builder: MeterBuilder, x: &Tensor) -> Result<Summary> {
    let meter: Meter = builder.start()?;
    let mut optimizer = Metered::wrap(Metered::<SGD>::new(Vec::new(), 0.1)?.into_inner());
    let _: (&SGD, Option<&Path>) = (optimizer.inner(), meter.run_dir());
    optimizer.inner_mut().set_learning_rate(0.5);
    meter.calibrate("dense", || x.sqr())?;
    let _phase: Phase = meter.phase("name");
    let batches: Data<_> = meter.data([x]);
    for batch in batches {
        let step: Step = meter.step();
        step.samples(1_usize)
            .tokens(1_i64)
            .loss(1_f32)
            .record("name", 1);
        let _: GradStore = backward(&step.data(|| batch.sqr())?)?;
        optimizer.backward_step(batch)?;
    }
    let _: String = meter.progress().to_string();
    match meter.finish() {
        Err(Error::Setting {
            setting,
            value,
            problem,
            ..
        }) => candle_core::bail!("{setting}{value}{problem}"),
        Err(Error::Findings {
            findings, summary, ..
        }) if findings.is_empty() => Ok(*summary),
        outcome => Ok(outcome?),
    }
}

fn wrappers(linear: Linear, x: &Tensor) -> Result<[Tensor; 6]> {
    let mut plain = Instrumented::new("name", linear.clone());
    let mut training = InstrumentedT::new("name", Dropout::new(0.1));
    *plain.inner_mut() = plain.inner().clone();
    *training.inner_mut() = training.inner().clone();
    let block = Recompute::new("name", plain.clone().into_inner()).always();
    let block_t = RecomputeT::new("name", training.clone().into_inner()).never();
    let _: (&Linear, &Dropout) = (
        block.clone().never().inner(),
        block_t.clone().always().inner(),
    );
    Ok([
        plain.forward(x)?,
        training.forward_t(x, true)?,
        block.forward(x)?,
        block_t.forward_t(x, true)?,
        Recompute::from_fn("name", |inputs| inputs[0].sqr()).call(&[x])?,
        replayed(|| Dropout::seeded(0.1, 1).forward_t(x, true))?,
    ])
}

fn spans() {
    use candle_meter::tracing::Level;
    use candle_meter::tracing_subscriber::prelude::*;
    let chosen = tracing_layer_for(|span| *span.level() == Level::INFO);
    candle_meter::tracing_subscriber::registry()
        .with(tracing_layer())
        .with(chosen)
        .init();
}

#[rustfmt::skip]
fn benchmarks(first: MeterBuilder, second: MeterBuilder, time: Duration) -> Result<Summary> {
    Benchmark::new(first).warmup(1).requests(1).batch(1).every(time).forward(|| Ok(1))?;
    Benchmark::new(second).at_random(time).in_bursts(2, time).generate(2, |turn| match turn {
        Turn::Reset | Turn::Prefill | Turn::Decode => Ok(()),
    })
}

fn reading(summary: &Summary, estimate: Estimate) {
    let _: [Option<&LayerSummary>; 2] = [summary.layer("path"), summary.training.layer("path")];
    let _: (Option<&PhaseSummary>, Option<&Finding>) =
        (summary.phase("path"), summary.finding("code"));
    let _: (f64, bool) = (summary.training.breakdown_ms.total(), estimate.covers(1.0));
    let _ = (summary.to_string(), serde_json::to_string(summary));
    let _ = [Basis::Measured, Basis::Apportioned, Basis::Modelled];
    let _ = [Hardware::Gpu, Hardware::Cpu, Hardware::Ram];
    let _ = (
        [Clock::Host, Clock::Device],
        [Scope::Device, Scope::Process],
    );
}

fn threads() {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(
        Meter,
        Error,
        Summary,
        Progress,
        Dropout,
        Metered<SGD>,
        Recompute<Linear>,
    )>();
}

macro_rules! fields {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {$(
        const _: fn(&$name) = |it| {
            let _ = format!("{it:?}{}", Clone::clone(it) == *it);
            $(let _: &$type = &it.$field;)*
        };
    )*};
}

fields! {
    Summary {
        format_version: u32, verdict: String, name: String, run: String, started: String,
        complete: bool, finished: bool, device: String, device_name: Option<String>, clock: Clock,
        tags: BTreeMap<String, String>, first_step: u64, total_steps: Option<u64>, duration_s: f64,
        dropped: u64, dropped_spans: u64, dropped_metric_points: u64, stray_layer_calls: u64,
        job: JobSummary, training: Steps, gradients: Option<Gradients>,
        memory: Option<MemorySummary>, inference: Option<InferenceSummary>, energy: Energy,
        emissions: Emissions, cost: Option<Cost>, forecast: ForecastSummary,
        phases: Vec<PhaseSummary>, findings: Vec<Finding>,
    }
    Progress {
        steps: u64, steps_per_s: Option<f64>, energy_j: Option<f64>, energy_basis: Option<Basis>,
        modelled_j: Option<f64>, power_w: Option<f64>, kg_co2e: Option<f64>,
        remaining_s: Option<Estimate>, final_energy_j: Option<Estimate>,
        final_kg_co2e: Option<Estimate>, usd: Option<f64>, final_usd: Option<Estimate>,
    }
    Estimate {
        value: f64, low: f64, high: f64,
    }
    Finding {
        code: String, layer: Option<String>, step: Option<u64>, message: String,
    }
    Gradients {
        trained: u64, lost: u64, frozen: u64, unused: u64, frozen_names: Vec<String>,
        unused_names: Vec<String>,
    }
    MemoryPeaks {
        used_bytes: Option<u64>, allocated_bytes: Option<u64>, reserved_bytes: Option<u64>,
    }
    Place {
        country: String, country_code: String, cloud: Option<String>, region: Option<String>,
    }
    PriceOrigin {
        as_of: Option<String>, source: String, inferred: bool,
    }
    Tariff {
        machine: Option<String>, gpus: Option<u32>, usd_per_hour: Option<f64>,
        price_origin: Option<PriceOrigin>, unpriced: Option<String>, usd_per_kwh: Option<f64>,
    }
    Breakdown {
        data: Option<f64>, forward: Option<f64>, backward: Option<f64>, optimizer: Option<f64>,
        other: Option<f64>,
    }
    Component {
        name: String, hardware: Hardware, joules: Option<f64>, basis: Basis, scope: Scope,
        shared: bool, method: String, hint: Option<String>, coverage: f64, power_avg_w: Option<f64>,
        power_peak_w: Option<f64>, gpu: Option<GpuSummary>,
    }
    Cost {
        tariff: Tariff, machines: usize, machine_usd: Option<f64>, electricity_usd: Option<f64>,
        total_usd: Option<f64>, final_usd: Option<Estimate>, usd_per_million_tokens: Option<f64>,
        usd_per_million_samples: Option<f64>, idle_gpu_usd: Option<f64>, phases: Vec<CostPart>,
        layers: Vec<CostPart>,
    }
    CostPart {
        path: String, usd: Option<f64>,
    }
    Emissions {
        kg_co2e: Option<f64>, pue: Option<f64>, g_per_kwh: Option<f64>, source: Option<String>,
        year: Option<u16>, place: Option<Place>, assumed: bool,
    }
    Energy {
        total_j: Option<f64>, basis: Option<Basis>, modelled_j: Option<f64>, outside_j: Option<f64>,
        above_idle_j: Option<f64>, power_avg_w: Option<f64>, power_peak_w: Option<f64>,
        idle_w: Option<f64>, too_short: bool, components: Vec<Component>,
        calibrated_w: BTreeMap<String, f64>, cpu_utilization_percent: Option<f64>,
        resident_bytes: Option<u64>, sampler_cpu_percent: Option<f64>,
    }
    ForecastCheck {
        steps_done: u64, duration_s: Estimate, duration_error_percent: Option<f64>,
        energy_j: Option<Estimate>, energy_error_percent: Option<f64>,
    }
    ForecastSummary {
        remaining_s: Option<Estimate>, final_energy_j: Option<Estimate>,
        final_kg_co2e: Option<Estimate>, scored_steps: u64, step_error_percent: Option<f64>,
        step_coverage_percent: Option<f64>, checks: Vec<ForecastCheck>,
    }
    GpuSummary {
        model: Option<String>, uuid: Option<String>, integrated_j: Option<f64>,
        utilization_percent: Option<f64>, memory_peak_bytes: Option<u64>,
        memory_total_bytes: Option<u64>, temperature_peak_c: Option<u32>, sm_clock_mhz: Option<f64>,
        memory_clock_mhz: Option<f64>, power_limit_w: Option<f64>,
        throttled_s: Option<BTreeMap<String, f64>>,
    }
    InferencePart {
        latency_s: Latency, throughput: f64, energy_j: Option<f64>,
        component_energy_j: BTreeMap<String, f64>, energy_basis: Option<Basis>,
        kg_co2e: Option<f64>, memory: MemoryPeaks,
    }
    InferenceSummary {
        requests: usize, batch: u64, new_tokens: Option<u64>, arrivals: Option<String>,
        forward: InferencePart, decode: Option<InferencePart>, generate: Option<InferencePart>,
        response_s: Option<Latency>, active_energy_j: Option<f64>, idle_energy_j: Option<f64>,
    }
    JobSummary {
        id: Option<String>, launcher: Option<String>, size: u32, ranks: Vec<RankSummary>,
        straggler: Option<u32>, slow_layers: Vec<String>,
    }
    Latency {
        mean: f64, p50: f64, p90: f64, p95: f64, p99: f64, stdev: f64, values: Vec<f64>,
    }
    LayerSummary {
        path: String, parent: Option<String>, kind: String, calls: f64, total_ms: f64, self_ms: f64,
        forward_ms: f64, backward_ms: Option<f64>, recompute_ms: Option<f64>, self_forward_ms: f64,
        self_backward_ms: Option<f64>, host_forward_ms: Option<f64>, host_backward_ms: Option<f64>,
        parameters: Option<u64>, activation_bytes: Option<u64>, nodes: Option<u64>,
        flops: Option<f64>, flops_per_s: Option<f64>, energy_j: Option<f64>,
        self_energy_j: Option<f64>, energy_basis: Option<Basis>,
    }
    MemorySummary {
        parameter_bytes: u64, gradient_bytes: u64, optimizer_bytes: Option<u64>,
        other_bytes: Option<u64>, activation_bytes: u64, transient_bytes: u64, peak_bytes: u64,
        unplanned_peak_bytes: u64, recomputed_blocks: usize, measured_peak_bytes: Option<u64>,
        measured_peak_of: Option<String>,
    }
    PhaseSummary {
        path: String, visits: u64, duration_s: f64, usage: Usage, steps: Steps, other_steps: u64,
        layers_outside_steps: Vec<LayerSummary>,
    }
    Quantiles {
        median: Option<f64>, p95: Option<f64>, mean: Option<f64>,
    }
    RankSummary {
        rank: u32, local_rank: Option<u32>, host: Option<String>, device: String, complete: bool,
        steps: u64, step_ms: Quantiles, breakdown_ms: Breakdown, work_ms: Option<f64>,
        samples_per_s: Option<f64>, tokens_per_s: Option<f64>, energy_j: Option<f64>,
    }
    Series {
        first: Option<f64>, last: Option<f64>,
    }
    Steps {
        steps: u64, detailed_steps: u64, warmup_steps: u64, detail_is_warmup: bool,
        step_ms: Quantiles, loss: Series, values: BTreeMap<String, Series>, samples: Option<u64>,
        tokens: Option<u64>, samples_per_s: Option<f64>, tokens_per_s: Option<f64>,
        joules_per_step: Option<f64>, joules_per_sample: Option<f64>, joules_per_token: Option<f64>,
        breakdown_ms: Breakdown, host_breakdown_ms: Option<Breakdown>, data_basis: Basis,
        layers: Vec<LayerSummary>,
    }
    Usage {
        energy_j: Option<f64>, energy_basis: Option<Basis>,
        component_energy_j: BTreeMap<String, f64>, energy_above_idle_j: Option<f64>,
        coverage: Option<f64>, power_avg_w: Option<f64>, power_peak_w: Option<f64>, too_short: bool,
    }
}

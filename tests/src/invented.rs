//! The records of a long run on a GPU, which no clock or sensor has measured.

use std::path::Path;

use candle_meter_record::{
    Basis, Call, CallGraph, Clock, End, Estimate, FORMAT_VERSION, Forecast, GpuState, Grid,
    Hardware, Intensity, Interval, Layer, LayerId, Nanos, Number, Part, Parts, Phase, Reading,
    Record, RecordSink, Run, RunWriter, Segment, Sensor, Step, Times, Values, Window,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const SECOND: u64 = 1_000_000_000;
/// A million of these, with their validations, are a month.
const STEP_NS: u64 = 2_570_000_000;
const STEPS_BETWEEN_VALIDATIONS: u64 = 1000;
const VALIDATION_NS: u64 = 20 * SECOND;

/// Gives `sink` a run of so many `steps`, each detailed, of so many `layers`. The GPU draws about
/// 600 W in training and 250 W in validation.
pub fn long_run(steps: u64, layers: u32, sink: &mut impl RecordSink) {
    declare(steps, layers, sink);
    let mut random = StdRng::seed_from_u64(0);
    let (mut now, mut second, mut validation) = (0, 0, Interval::default());
    for index in 0..steps {
        let step = step(index, now, layers, &mut random);
        now += step.parts.total().0;
        sink.record(&Record::Step(step));
        if (index + 1) % STEPS_BETWEEN_VALIDATIONS == 0 {
            validation = Interval::lasting(Nanos(now), Nanos(VALIDATION_NS));
            now += VALIDATION_NS;
            sink.record(&Record::Phase(Phase {
                path: "validation".into(),
                start_ns: validation.start_ns,
                duration_ns: validation.duration(),
                device_start_ns: Some(validation.start_ns),
                reference: None,
            }));
        }
        while (second + 1) * SECOND <= now {
            sink.record(&Record::Window(window(second, validation, &mut random)));
            second += 1;
            if second % 30 == 0 {
                sink.record(&Record::Forecast(forecast(index, steps, now)));
            }
        }
    }
    sink.record(&Record::End(End {
        duration_ns: Nanos(now),
        finished: true,
    }));
}

/// Stores a [`long_run`] in `folder` through the real writer.
pub fn write_long_run(folder: &Path, steps: u64, layers: u32) -> anyhow::Result<()> {
    let (mut writer, mut records) = (RunWriter::new(folder, 0), 0_u64);
    long_run(steps, layers, &mut |record: &Record| {
        writer.record(record);
        records += 1;
        if records.is_multiple_of(10_000) {
            // What fails is tried again by the last flush.
            let _ = writer.flush();
        }
    });
    Ok(writer.flush()?)
}

fn declare(steps: u64, layers: u32, sink: &mut impl RecordSink) {
    let run = Run {
        format_version: FORMAT_VERSION,
        name: "invented".into(),
        device: "cuda:0".into(),
        clock: Clock::Device,
        total_steps: Some(steps),
        grid: Some(Grid {
            pue: 1.0,
            intensity: Intensity::default(),
        }),
        ..Run::default()
    };
    sink.record(&Record::Run(run.into()));
    for (name, hardware) in [
        ("gpu0", Hardware::Gpu),
        ("cpu", Hardware::Cpu),
        ("ram", Hardware::Ram),
    ] {
        sink.record(&Record::Sensor(Sensor {
            name: name.into(),
            hardware,
            resolution_ns: Nanos(SECOND / 10),
            ..Sensor::default()
        }));
    }
    for id in 1..=layers {
        sink.record(&Record::Layer(Layer {
            id: LayerId(id),
            path: format!("encoder.layer.{id}"),
            kind: "dense".into(),
            parameters: Some(1 << 24),
            ..Layer::default()
        }));
    }
}

fn step(index: u64, now: u64, layers: u32, random: &mut StdRng) -> Step {
    let is_slow = random.random_ratio(1, 500);
    let time = STEP_NS + random.random_range(0..STEP_NS / 50) + u64::from(is_slow) * SECOND;
    let parts = |time: u64| Parts {
        data_ns: Nanos(time / 1000),
        forward_ns: Some(Nanos(time / 10 * 3)),
        backward_ns: Some(Nanos(time / 10 * 6)),
        optimizer_ns: Some(Nanos(time / 11)),
        meter_ns: Nanos(time / 10_000),
        other_ns: Nanos(time / 200),
    };
    let (calls, timeline) = detail(layers);
    let lag = random.random_range(0..SECOND / 100).min(now);
    Step {
        index,
        phase: "train".into(),
        start_ns: Nanos(now - lag),
        ran: vec![Interval::lasting(Nanos(now), parts(time).total())],
        training: true,
        warmup: index < 3,
        slow: is_slow,
        parts: parts(time),
        host: Some(parts(time / 3)),
        data_basis: Basis::Measured,
        values: Values {
            samples: Some(64),
            tokens: Some(32_768),
            loss: Some(Number(random.random_range(1f32..5.0).into())),
            ..Values::default()
        },
        calls,
        timeline,
        operators: None,
        detail_cost_ns: Some(Nanos(time / 5000)),
        detail_weight: None,
        traceparent: None,
    }
}

fn detail(layers: u32) -> (Vec<Call>, Vec<Segment>) {
    let [forward_ns, backward_ns] =
        [3, 6].map(|tenths| Nanos(STEP_NS / 10 * tenths / u64::from(layers)));
    let own = Times {
        forward_ns,
        backward_ns: Some(backward_ns),
        recompute_ns: None,
    };
    let call = |id| Call {
        layer: LayerId(id),
        depth: 0,
        own,
        host: Some(own),
        graph: Some(CallGraph {
            nodes: 12,
            activation_bytes: 1 << 28,
            shape: vec![64, 512, 4096],
            dtype: "bf16".into(),
            ..CallGraph::default()
        }),
    };
    let stretch = |part, duration_ns| {
        move |call| Segment {
            part,
            call,
            duration_ns,
            host_ns: Some(duration_ns),
        }
    };
    let places = 0..layers as usize;
    let forward = places.clone().map(stretch(Part::Forward, forward_ns));
    let backward = places.rev().map(stretch(Part::Backward, backward_ns));
    (
        (1..=layers).map(call).collect(),
        forward.chain(backward).collect(),
    )
}

fn window(second: u64, validation: Interval, random: &mut StdRng) -> Window {
    let mut reading = |training_w: f32, validation_w: f32| {
        let watts: Vec<_> = (0..10)
            .map(|tick| {
                let time = Nanos(second * SECOND + tick * SECOND / 10 + SECOND / 20);
                let validates = (validation.start_ns..validation.end_ns).contains(&time);
                random.random_range(0.85..1.15) * if validates { validation_w } else { training_w }
            })
            .collect();
        Reading {
            joules: watts.iter().copied().map(f64::from).sum::<f64>() / 10.0,
            watts,
            ..Reading::default()
        }
    };
    let (mut gpu, cpu, mut ram) = (reading(600., 250.), reading(40., 30.), reading(5., 5.));
    ram.watts.clear();
    gpu.gpu = Some(GpuState {
        utilization_percent: Some(97),
        memory_used_bytes: Some(70 << 30),
        temperature_c: Some(70),
        sm_clock_mhz: Some(1980),
        memory_clock_mhz: Some(2619),
        power_limit_w: Some(700.0),
        throttled_by: Some([].into()),
        shared: Some(false),
    });
    Window {
        start_ns: Nanos(second * SECOND),
        ticks_ns: vec![Nanos(SECOND / 10); 10],
        readings: vec![Some(gpu), Some(cpu), Some(ram)],
        process_cpu_ns: Some(Nanos(SECOND)),
        sampler_cpu_ns: Some(Nanos(SECOND / 1000)),
        resident_bytes: Some(8 << 30),
    }
}

fn forecast(index: u64, steps: u64, now: u64) -> Forecast {
    let step_s = Nanos(now).as_secs() / (index + 1) as f64;
    let estimate = |value| Some(Estimate::around(value, 0.02));
    Forecast {
        at_ns: Nanos(now),
        steps_done: index + 1,
        step_s: estimate(step_s),
        duration_s: estimate(step_s * steps as f64),
        energy_j: estimate(640.0 * step_s * steps as f64),
        kg_co2e: estimate(step_s * steps as f64 / 1e4),
        ..Forecast::default()
    }
}

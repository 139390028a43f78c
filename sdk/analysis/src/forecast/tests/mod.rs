//! Tests of the forecast on simulated runs, whose true times are known.

mod saving;
mod time_left;

use candle_meter_record::*;

use super::*;

const WARM_UP: u64 = 3;

/// A dense layer and an attention, on a machine that draws 100 W.
struct SimulatedRun {
    forecaster: Forecaster,
    random: fastrand::Rng,
    noise: f64,
    /// The factor on the attention's time.
    factor: f64,
    /// The share of the tokens that the program counts, if it counts them.
    counted_share: Option<f64>,
    now_s: f64,
    read_s: f64,
    first_step: u64,
    index: u64,
    forecasts: Vec<Forecast>,
    slowdowns: Vec<Finding>,
}

fn nanos(seconds: f64) -> Nanos {
    Nanos((seconds * 1e9) as u64)
}

/// The forward time of each layer. The backward pass takes twice as long, and the optimizer 10 ms.
fn layer_seconds((batch, seq): (usize, usize)) -> [f64; 2] {
    let tokens = (batch * seq) as f64;
    [
        1e-3 + 4e-5 * tokens,
        2e-3 + 1e-5 * tokens + 5e-7 * tokens * seq as f64,
    ]
}

fn step_seconds(shape: (usize, usize)) -> f64 {
    0.01 + 3.0 * layer_seconds(shape).iter().sum::<f64>()
}

impl SimulatedRun {
    fn new(total_steps: u64, noise: f64) -> Self {
        Self::resumed(0, total_steps, noise, None, 4096)
    }

    fn resumed(
        first_step: u64,
        total_steps: u64,
        noise: f64,
        inherited: Option<Profile>,
        parameters: u64,
    ) -> Self {
        let intensity = Intensity {
            g_per_kwh: 360.0,
            ..Intensity::default()
        };
        let run = Run {
            device: "cpu".into(),
            first_step,
            total_steps: Some(total_steps),
            grid: Some(Grid {
                pue: 2.0,
                intensity,
            }),
            ..Run::default()
        };
        let mut run = Self {
            forecaster: Forecaster::new(&run, inherited.into_iter().collect()),
            random: fastrand::Rng::with_seed(total_steps),
            noise,
            factor: 1.0,
            counted_share: None,
            now_s: 0.0,
            read_s: 0.0,
            first_step,
            index: first_step,
            forecasts: Vec::new(),
            slowdowns: Vec::new(),
        };
        for (id, path, parameters, parameter_shapes) in [
            (1, "dense", parameters, vec![vec![64, 64]]),
            (2, "attention", 0, vec![]),
        ] {
            let (id, parameters) = (LayerId(id), Some(parameters));
            run.record(Record::Layer(Layer {
                id,
                path: path.into(),
                parameters,
                parameter_shapes,
                ..Layer::default()
            }));
        }
        run
    }

    fn record(&mut self, record: Record) {
        let ForecastUpdate { forecast, slowdown } = self.forecaster.add(&record);
        self.forecasts.extend(forecast);
        self.slowdowns.extend(slowdown);
    }

    fn pass(&mut self, seconds: f64) {
        self.now_s += seconds;
        while self.read_s + 1.0 <= self.now_s {
            let readings = vec![Some(Reading {
                joules: 100.0,
                ..Reading::default()
            })];
            let (start_ns, ticks_ns) = (nanos(self.read_s), vec![nanos(1.0)]);
            self.record(Record::Window(Window {
                start_ns,
                ticks_ns,
                readings,
                ..Window::default()
            }));
            self.read_s += 1.0;
        }
    }

    fn step(&mut self, shape @ (batch, seq): (usize, usize), wait_s: f64) {
        let warmup = self.index < self.first_step + WARM_UP;
        let normal = (0..12).map(|_| self.random.f64()).sum::<f64>() - 6.0;
        let slowness = if warmup {
            20.0
        } else {
            (self.noise * normal).exp()
        };
        let [dense, attention] = layer_seconds(shape).map(|seconds| slowness * seconds);
        let call = |layer, seconds: f64, score_bytes: usize| Call {
            layer: LayerId(layer),
            own: Times {
                forward_ns: nanos(seconds),
                backward_ns: Some(nanos(2.0 * seconds)),
                recompute_ns: None,
            },
            graph: Some(CallGraph {
                nodes: 5,
                activation_bytes: (batch * seq * 512 + score_bytes) as u64,
                score_bytes: score_bytes as u64,
                products: match score_bytes {
                    0 => vec![[(batch * seq) as f64, 64.0, 64.0]],
                    _ => Vec::new(),
                },
                attention: (score_bytes > 0).then_some([(batch * seq) as f64, seq as f64, 64.0]),
                shape: vec![batch, seq, 64],
                dtype: "f32".into(),
                ..CallGraph::default()
            }),
            ..Call::default()
        };
        let forward_s = dense + self.factor * attention;
        let parts = Parts {
            data_ns: nanos(wait_s),
            forward_ns: Some(nanos(forward_s)),
            backward_ns: Some(nanos(2.0 * forward_s)),
            optimizer_ns: Some(nanos(0.01 * slowness)),
            ..Parts::default()
        };
        let step = Step {
            index: self.index,
            start_ns: nanos(self.now_s),
            training: true,
            warmup,
            parts,
            values: Values {
                tokens: self
                    .counted_share
                    .map(|share| (share * (batch * seq) as f64) as u64),
                ..Values::default()
            },
            calls: vec![
                call(1, dense, 0),
                call(2, self.factor * attention, batch * seq * seq * 16),
            ],
            ..Step::default()
        };
        self.index += 1;
        self.pass(parts.total().as_secs());
        self.record(Record::Step(step));
    }

    fn train(&mut self, steps: u64, shape: (usize, usize)) -> &mut Self {
        (0..steps).for_each(|_| self.step(shape, 0.0));
        self
    }

    fn train_on_mixed_shapes(&mut self, steps: u64) -> &mut Self {
        for _ in 0..steps {
            let shape = (self.random.usize(2..=16), self.random.usize(16..=64));
            self.step(shape, 0.0);
        }
        self
    }

    fn phase(&mut self, path: &str, seconds: f64) {
        let (start_ns, duration_ns) = (nanos(self.now_s), nanos(seconds));
        self.record(Record::Step(Step {
            start_ns,
            parts: Parts {
                other_ns: duration_ns,
                ..Parts::default()
            },
            ..Step::default()
        }));
        self.pass(seconds);
        self.record(Record::Phase(Phase {
            path: path.into(),
            start_ns,
            duration_ns,
            device_start_ns: None,
            reference: None,
        }));
    }

    fn forecast_after(&self, steps: u64) -> Forecast {
        *self
            .forecasts
            .iter()
            .find(|forecast| forecast.steps_done >= steps)
            .unwrap()
    }

    /// The relative error of the duration forecast after `steps`, now that the run has ended.
    fn error_after(&self, steps: u64) -> f64 {
        (self.forecast_after(steps).duration_s.unwrap().value / self.now_s - 1.0).abs()
    }
}

#[test]
fn mixed_shapes_tell_the_time_of_one_twice_as_large() {
    let mut run = SimulatedRun::new(30, 0.03);
    run.train_on_mixed_shapes(30);
    assert!(run.forecaster.predictor.score.mean_error().unwrap() < 0.07);
    let profile = run.forecaster.into_profile().unwrap();
    for shape @ (batch, seq) in [(32, 128), (1, 128), (32, 8)] {
        let (batch, seq) = (batch as f64, seq as f64);
        let sizes = Shape { batch, seq }.sizes();
        let seconds = profile.seconds(&sizes).unwrap() * profile.latest_run.time_factor;
        let error = seconds / step_seconds(shape) - 1.0;
        assert!(error.abs() < 0.1, "{shape:?}: {error}");
        assert!(profile.range.unwrap().distance(&sizes) > 0.01);
    }
}

#[test]
fn a_step_is_scored_before_it_is_learnt_from() {
    let mut run = SimulatedRun::new(100, 0.0);
    run.train(WARM_UP + 1, (8, 32)).factor = 11.0;
    assert_eq!(run.forecaster.predictor.score.steps, 0);
    let Score {
        steps,
        errors,
        covered,
    } = run.train(1, (8, 32)).forecaster.predictor.score;
    let truth = step_seconds((8, 32)) + 30.0 * layer_seconds((8, 32))[1];
    assert!((errors - (1.0 - step_seconds((8, 32)) / truth)).abs() < 1e-6);
    assert_eq!((steps, covered), (1, 0));
}

#[test]
fn noise_is_covered_nine_times_in_ten_and_is_no_slowdown() {
    for noise in [0.01, 0.1, 0.3] {
        let mut run = SimulatedRun::new(3000, noise);
        let score = run.train_on_mixed_shapes(3000).forecaster.predictor.score;
        assert!(
            (0.87..0.93).contains(&(score.covered as f64 / score.steps as f64)),
            "{noise}: {score:?}"
        );
        assert!(run.slowdowns.is_empty(), "{noise}: {:?}", run.slowdowns);
        assert!(
            run.forecast_after(300)
                .duration_s
                .unwrap()
                .covers(run.now_s),
            "{noise}"
        );
    }
}

#[test]
fn warm_up_validation_checkpoints_and_a_resume_leave_the_end_right() {
    let mut run = SimulatedRun::resumed(5030, 7030, 0.02, None, 4096);
    run.phase("load", 30.0);
    while run.index < 7030 {
        // The checkpoint is in no phase, so it holds up the next step.
        run.step(
            (8, 32),
            if run.index.is_multiple_of(70) {
                1.5
            } else {
                0.0
            },
        );
        if run.index.is_multiple_of(50) {
            run.phase(&format!("validation {}", run.index), 2.0);
        }
    }
    assert!(run.error_after(5230) < 0.02, "{}", run.error_after(5230));
    assert!(run.slowdowns.is_empty());
    let Forecast {
        energy_j, kg_co2e, ..
    } = run.forecast_after(5230);
    assert!((energy_j.unwrap().value / (100.0 * run.now_s) - 1.0).abs() < 0.02);
    assert!((kg_co2e.unwrap().value / energy_j.unwrap().value / 2e-7 - 1.0).abs() < 1e-9);
}

#[test]
fn one_stall_and_one_early_phase_are_not_taken_for_periodic_pauses() {
    let mut run = SimulatedRun::new(1000, 0.02);
    run.train(10, (8, 32)).phase("compile", 20.0);
    run.train(80, (8, 32)).step((8, 32), 20.0);
    assert!(run.train(909, (8, 32)).error_after(100) < 0.01);
}

#[test]
fn a_lasting_slowdown_is_named_and_followed_but_a_burst_is_not() {
    let mut run = SimulatedRun::new(2000, 0.03);
    run.train(300, (8, 32)).factor = 5.0;
    run.train(12, (8, 32)).factor = 1.0;
    assert!(run.train(488, (8, 32)).slowdowns.is_empty());
    run.factor = 2.0;
    run.train(1200, (8, 32));
    let [finding] = &*run.slowdowns else {
        panic!("{:?}", run.slowdowns)
    };
    assert_eq!(finding.layer.as_deref(), Some("attention"));
    assert!(
        finding.message.contains("step 800, steps take 1.3"),
        "{}",
        finding.message
    );
    assert!(run.error_after(700) > 0.1 && run.error_after(900) < 0.01);
}

#[test]
fn longer_sequences_move_the_forecast_and_are_no_slowdown() {
    let mut run = SimulatedRun::new(1000, 0.03);
    run.train(500, (8, 32)).train(500, (8, 128));
    assert!(run.slowdowns.is_empty(), "{:?}", run.slowdowns);
    assert!(run.error_after(550) < 0.02, "{}", run.error_after(550));
}

#[test]
fn a_saved_run_starts_the_next_unless_that_is_of_another_model() {
    let train = |inherited, parameters| {
        let mut run = SimulatedRun::resumed(0, 1000, 0.02, inherited, parameters);
        for _ in 0..4 {
            run.train(250, (8, 32)).phase("validation", 10.0);
        }
        run
    };
    let (file, mut predictor) = (tempfile::tempdir().unwrap(), Profiles::default());
    let (file, first) = (file.path().join("saved.json"), train(None, 4096));
    assert!(first.forecasts[0].steps_done > WARM_UP && first.error_after(100) > 0.2);
    predictor.keep(first.forecaster.into_profile().unwrap());
    predictor.save(&file).unwrap();

    let saved = || Profiles::open_or_new(&file).unwrap().last().cloned();
    let second = train(saved(), 4096);
    assert!(second.forecasts[0].steps_done == 1 && second.error_after(1) < 0.05);
    assert!(second.error_after(100) < 0.01);
    let other = train(saved(), 8192);
    assert!(other.forecasts[0].steps_done > WARM_UP);
    let mut predictor = Profiles::open_or_new(&file).unwrap();
    for run in [other, second] {
        predictor.keep(run.forecaster.into_profile().unwrap());
    }
    assert_eq!(
        predictor
            .iter()
            .map(|profile| profile.runs.len())
            .collect::<Vec<_>>(),
        [1, 2]
    );
}

#[test]
fn a_count_of_tokens_without_their_padding_does_not_shorten_the_sequence() {
    let mut run = SimulatedRun::new(10, 0.0);
    run.counted_share = Some(0.5);
    run.train(10, (8, 32));
    let usual = run.forecaster.into_profile().unwrap().latest_run;
    assert_eq!(
        Shape::mean(&usual.sizes),
        Shape {
            batch: 8.0,
            seq: 32.0
        }
    );
}

//! The time left after a slow start, and with steps that overlap.

use super::*;

impl SimulatedRun {
    /// Trains one step for each factor, which takes that many times the normal time.
    fn train_slowly(&mut self, factors: impl IntoIterator<Item = f64>) -> &mut Self {
        for factor in factors {
            let [_, attention] = layer_seconds((8, 32));
            self.factor = 1.0 + (factor - 1.0) * step_seconds((8, 32)) / (3.0 * attention);
            self.train(1, (8, 32));
        }
        self.factor = 1.0;
        self
    }

    /// The time left as forecast after `steps` steps, relative to the time that was really left.
    fn left_after(&self, steps: u64) -> Estimate {
        let mut forecasts = self.forecasts.iter();
        let seen = forecasts.rfind(|seen| seen.steps_done <= steps).unwrap();
        let left_s = self.now_s - seen.at_ns.as_secs();
        let told = seen.remaining_s(seen.at_ns).unwrap();
        told.map(|seconds| seconds / left_s)
    }

    #[track_caller]
    fn assert_right_after(&self, steps: u64, tolerance: f64) {
        let left = self.left_after(steps);
        assert!(
            (left.value - 1.0).abs() < tolerance && left.covers(1.0),
            "after {steps} steps: {left:?}"
        );
    }
}

#[test]
fn a_slow_start_is_left_out_two_steps_after_its_end() {
    for (slow_steps, factor) in [(1, 100.0), (5, 20.0), (5, 2.0), (40, 3.0), (128, 10.0)] {
        let mut run = SimulatedRun::resumed(900, 2900, 0.03, None, 4096);
        run.train(WARM_UP, (8, 32))
            .train_slowly(vec![factor; slow_steps]);
        let end = run.index;
        run.train(2900 - end, (8, 32));
        for later in [2, 10, 30, 300] {
            run.assert_right_after(end + later, 0.06);
        }
        assert!(run.slowdowns.is_empty(), "{:?}", run.slowdowns);
    }
}

#[test]
fn a_start_that_gets_faster_by_degrees_is_left_out() {
    let mut run = SimulatedRun::new(1000, 0.03);
    let factors = (0..30).map(|step| 1.0 + 30.0 * 0.7_f64.powi(step));
    run.train(WARM_UP, (8, 32)).train_slowly(factors);
    run.train(1000 - run.index, (8, 32));
    run.assert_right_after(40, 0.15);
    run.assert_right_after(80, 0.05);
}

#[test]
fn a_slow_start_is_found_among_steps_of_mixed_sizes() {
    let mut run = SimulatedRun::new(1000, 0.03);
    run.factor = 60.0;
    run.train_on_mixed_shapes(WARM_UP + 8).factor = 1.0;
    run.train_on_mixed_shapes(1000 - run.index);
    run.assert_right_after(50, 0.15);
}

#[test]
fn stalls_that_only_the_start_had_are_not_expected_again() {
    let mut run = SimulatedRun::new(2000, 0.03);
    for _ in 0..3 {
        run.train(7, (8, 32)).train_slowly([30.0]);
    }
    run.train(2000 - run.index, (8, 32));
    run.assert_right_after(120, 0.03);
}

#[test]
fn a_few_fast_steps_do_not_make_a_slow_start_of_all_before_them() {
    let mut run = SimulatedRun::new(1000, 0.03);
    run.train_slowly([3.0; 60]).train_slowly([1.0; 3]);
    run.train_slowly(vec![3.0; 1000 - 63]);
    run.assert_right_after(70, 0.06);
    assert!(run.slowdowns.is_empty(), "{:?}", run.slowdowns);
}

#[test]
fn steps_that_overlap_move_the_run_on_by_their_union() {
    // Each thread's start and step time, and the pause after each step, in milliseconds.
    let staggered: Vec<_> = (0..8).map(|thread| (25 * thread, 200)).collect();
    for (threads, pause_ms) in [
        (vec![(0, 200); 8], 0),
        (vec![(0, 200); 8], 100),
        (staggered, 0),
        (vec![(0, 200), (0, 230), (0, 260), (0, 290)], 0),
    ] {
        let mut steps = Vec::new();
        for &(start_ms, step_ms) in &threads {
            let starts = (start_ms..40_000).step_by(step_ms + pause_ms);
            steps.extend(starts.map(|start_ms| (start_ms + step_ms, step_ms)));
        }
        steps.sort();
        let mut run = SimulatedRun::new(steps.len() as u64, 0.0);
        for (&(end_ms, step_ms), index) in steps.iter().zip(0..) {
            run.now_s = end_ms as f64 / 1e3;
            let other_ns = Nanos(1_000_000 * step_ms as u64);
            run.record(Record::Step(Step {
                index,
                start_ns: Nanos(1_000_000 * end_ms as u64) - other_ns,
                training: true,
                warmup: index < WARM_UP,
                parts: Parts {
                    other_ns,
                    ..Parts::default()
                },
                ..Step::default()
            }));
        }
        for done in [40, 100, 400] {
            run.assert_right_after(done, 0.06);
        }
        assert!(run.slowdowns.is_empty(), "{:?}", run.slowdowns);
    }
}

//! Phases nest, and each has its own totals.

use candle_core::Result;
use candle_meter::{Summary, backward, layer};

use crate::support::{
    Bench, assert_exact, calls, nap, try_alone, try_on_manual_clock, variable, warnings,
};

fn visits(summary: &Summary) -> Vec<(&str, u64, u64)> {
    let mut phases: Vec<_> = summary
        .phases
        .iter()
        .map(|phase| (&*phase.path, phase.visits, phase.steps.steps))
        .collect();
    phases.sort_unstable();
    phases
}

#[test]
fn evaluation_inside_the_loop_is_left_out_of_the_training_step() -> Result<()> {
    try_on_manual_clock(|| {
        for inside_the_step in [true, false] {
            let (bench, weight) = (Bench::new(), variable());
            let meter = bench.meter();
            for _ in 0..3 {
                let step = meter.step();
                backward(&layer("model", || (nap(7), weight.sqr()).1)?)?;
                let _still_open = inside_the_step.then_some(step);
                let _phase = meter.phase("validation");
                for _ in 0..2 {
                    meter.step().loss(9.0);
                    let _step = meter.step();
                    layer("model", || nap(5));
                }
            }
            let summary = meter.finish()?;

            assert_eq!(visits(&summary), [("train", 0, 3), ("validation", 3, 12)]);
            assert_exact(summary.training.breakdown_ms.total(), 7.0);
            assert_eq!(summary.training.loss.last, None);
            let validation = summary.phase("validation").unwrap();
            assert_exact(validation.duration_s, 0.03);
            assert_exact(validation.steps.breakdown_ms.forward, 2.5);
            assert_eq!(
                (
                    validation.steps.loss.last,
                    validation.steps.breakdown_ms.backward
                ),
                (Some(9.0), None)
            );
        }
        Ok(())
    })
}

#[test]
fn training_steps_count_in_any_phase() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.meter();
        for _ in 0..2 {
            let _epoch = meter.phase("epoch");
            let step = meter.step();
            backward(&weight.sqr()?)?;
            drop(step);
            let _inner = meter.phase("save");
            nap(5);
        }
        let summary = meter.finish()?;
        assert_eq!(summary.training.steps, 2);
        assert_eq!(visits(&summary), [("epoch", 2, 2), ("epoch/save", 2, 0)]);
        assert_exact(summary.phase("epoch").unwrap().duration_s, 0.01);
        Ok(())
    })
}

#[test]
fn layers_are_timed_in_a_phase_without_steps() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.meter();
        layer("before any phase", || ());
        let phase = meter.phase("inference");
        (0..20_000).for_each(|_| layer("decode", || ()));
        layer("prefill", || nap(5));
        drop(phase);
        let _phase = meter.phase("saliency");
        for _ in 0..3 {
            backward(&layer("model", || weight.sqr())?)?;
        }
        let summary = meter.finish()?;

        let inference = &summary.phase("inference").unwrap().layers_outside_steps;
        assert_eq!(calls(inference), [("decode", 20_000.0), ("prefill", 1.0)]);
        assert_exact(inference[1].forward_ms, 5.0);
        let saliency = &summary.phase("saliency").unwrap().layers_outside_steps;
        assert_eq!(
            (calls(saliency), saliency[1].nodes),
            (vec![("model", 3.0)], Some(3))
        );
        assert!(summary.to_string().contains("prefill"));
        assert_eq!(warnings(&summary), [""; 0]);
        Ok(())
    })
}

#[test]
fn guards_may_be_replaced_and_may_outlive_the_meter() -> Result<()> {
    let bench = Bench::new();
    let meter = bench.meter();
    let mut phase = meter.phase("first");
    let mut step = meter.step();
    for _ in 0..2 {
        step.samples(1);
        step = meter.step();
    }
    drop(std::mem::replace(&mut phase, meter.phase("second")));
    step.samples(100);
    let open = meter.step();
    let summary = meter.finish()?;
    open.loss(1.0);

    assert_eq!(
        visits(&summary),
        [("first", 1, 3), ("first/second", 1, 0), ("second", 1, 1)]
    );
    assert_eq!(summary.phase("first").unwrap().steps.samples, Some(2));
    assert!(summary.complete && summary.finished);
    Ok(())
}

#[test]
fn endless_phase_names_are_capped_with_a_warning() -> Result<()> {
    try_alone(|| {
        let bench = Bench::new();
        let meter = bench.meter();
        (0..1100).for_each(|epoch| drop(meter.phase(format!("epoch {epoch}"))));
        let summary = meter.finish()?;
        assert_eq!(summary.phase("(more phases)").unwrap().visits, 100);
        assert_eq!(
            (summary.phases.len(), warnings(&summary)),
            (1001, vec!["limit"])
        );
        Ok(())
    })
}

//! A live run's cost.

use crate::support::{Bench, assert_close, nap, on_manual_clock};

#[test]
fn a_machine_gives_a_cost_while_it_runs_and_a_place_for_the_carbon() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let meter = bench
            .builder()
            .machine("GCP:a2-highgpu-1g:us-central1-a")
            .start()
            .unwrap();
        for _ in 0..5 {
            meter.step().tokens(1000);
            nap(2);
        }
        let summary = meter.finish().unwrap();
        let (cost, usd) = (summary.cost.as_ref().unwrap(), 3.673385 * 0.01 / 3600.0);
        assert_close(cost.total_usd, usd, 1e-12);
        assert_close(cost.usd_per_million_tokens, 200.0 * usd, 1e-12);
        // The run is on the processor, so the whole of that went on a GPU that did nothing.
        assert_eq!(cost.idle_gpu_usd, cost.total_usd);
        assert_eq!(
            summary.emissions.place.as_ref().unwrap().region.as_deref(),
            Some("us-central1")
        );
        assert!(summary.to_string().contains("as of 2026-07-30"));
        assert_eq!(
            candle_meter_report::summarize(bench.dir.path())
                .unwrap()
                .cost,
            summary.cost
        );
    });
}

#[test]
fn the_region_of_the_carbon_is_that_of_the_price() {
    let meter = Bench::new()
        .builder()
        .machine("a2-highgpu-1g")
        .region("gcp:europe-west4");
    let cost = meter.start().unwrap().finish().unwrap().cost.unwrap();
    assert_eq!(
        cost.tariff.machine.unwrap(),
        "gcp:a2-highgpu-1g+1xA100:europe-west4"
    );
}

#[test]
fn a_wrong_name_or_price_is_refused_and_a_missing_price_is_unknown() {
    let bench = Bench::new();
    let error = bench.builder().machine("aws:g5.xlarg").start().unwrap_err();
    assert!(
        error.to_string().contains("The nearest are aws:g5.xlarge"),
        "{error}"
    );
    assert!(bench.builder().usd_per_hour(f64::NAN).start().is_err());
    let summary = bench
        .builder()
        .machine("aws:g5.xlarge:spot")
        .usd_per_kwh(0.2)
        .start()
        .unwrap()
        .finish()
        .unwrap();
    assert!(
        summary
            .to_string()
            .contains("Cost: unknown, as no price is known")
    );
    assert_eq!(summary.cost.unwrap().total_usd, None);
}

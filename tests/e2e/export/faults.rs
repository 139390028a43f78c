use std::fs;

use candle_meter::Meter;
use candle_meter_report::summarize;
use candle_meter_tests::collector::{Behaviour, Collector};

use super::metrics::total;
use super::{SPANS_PER_STEP, train};
use crate::support::{Bench, on_manual_clock, wait_until, warnings};

/// Too few to be judged `input-bound`, as a nap on one thread lengthens a step on another.
const STEPS: usize = 3;

/// At once, as the exporter's time-outs and its pauses between tries are in real time.
fn for_each(behaviours: &[Behaviour], test: impl Fn(Collector) + Sync) {
    std::thread::scope(|scope| {
        for &behaviour in behaviours {
            let thread = std::thread::Builder::new().name(format!("{behaviour:?}"));
            let test = &test;
            thread
                .spawn_scoped(scope, move || test(Collector::new(behaviour).unwrap()))
                .unwrap();
        }
    });
}

fn start(bench: &Bench, collector: &Collector) -> Meter {
    bench
        .builder()
        .otlp_endpoint(collector.url())
        .start()
        .unwrap()
}

#[test]
fn a_collector_that_takes_nothing_costs_one_warning_and_a_count() {
    on_manual_clock(|| {
        use Behaviour::{Absent, Answers, Hangs, HangsUp};
        for_each(
            &[
                Absent,
                Hangs,
                HangsUp,
                Answers(429),
                Answers(503),
                Answers(400),
            ],
            |collector| {
                let bench = Bench::new();
                let meter = start(&bench, &collector);
                train(&bench, &meter, STEPS);
                for summary in [
                    meter.finish().unwrap(),
                    summarize(bench.dir.path()).unwrap(),
                ] {
                    assert_eq!(warnings(&summary), ["export"]);
                    assert_eq!(summary.dropped_spans, (STEPS * SPANS_PER_STEP) as u64);
                    assert!(summary.dropped_metric_points > 0);
                    assert!(
                        summary.complete
                            && summary.training.steps == STEPS as u64
                            && summary.dropped == 0
                    );
                }
            },
        );
    });
}

#[test]
fn the_export_resumes_and_makes_up_for_a_short_outage() {
    on_manual_clock(|| {
        use Behaviour::{Absent, Answers, HangsUp, Keeps};
        for_each(
            &[Absent, HangsUp, Answers(429), Answers(503)],
            |mut collector| {
                let bench = Bench::new();
                let meter = start(&bench, &collector);
                train(&bench, &meter, STEPS);
                let is_warned =
                    || summarize(bench.dir.path()).is_ok_and(|run| warnings(&run) == ["export"]);
                wait_until(is_warned);
                collector.behave(Keeps).unwrap();
                wait_until(|| collector.seen().span_count == STEPS * SPANS_PER_STEP);

                let summary = meter.finish().unwrap();
                assert_eq!(
                    (summary.dropped_spans, summary.dropped_metric_points),
                    (0, 0)
                );
                assert_eq!(warnings(&summary), ["export"]);
            },
        );
    });
}

#[test]
fn a_collector_that_asks_for_a_pause_gets_it() {
    on_manual_clock(|| {
        for_each(&[60, 300].map(Behaviour::AsksForPause), |collector| {
            let bench = Bench::new();
            let meter = start(&bench, &collector);
            train(&bench, &meter, 1);
            wait_until(|| collector.seen().requests == 2);
            train(&bench, &meter, 4);
            // One more is the first loader's last fetch, which found no batch.
            let spans = 5 * SPANS_PER_STEP as u64 + 1;
            assert_eq!(meter.finish().unwrap().dropped_spans, spans);
            assert_eq!(
                collector.seen().requests,
                3,
                "one for each signal, and the run's end"
            );
        });
    });
}

#[test]
fn a_run_is_seen_to_end_although_its_last_request_is_told_to_wait() {
    on_manual_clock(|| {
        for seconds in [3, 60] {
            let (bench, mut collector) = (Bench::new(), Collector::new(Behaviour::Keeps).unwrap());
            let meter = start(&bench, &collector);
            wait_until(|| !collector.seen().metrics.is_empty());
            collector.behave(Behaviour::AsksOnce(seconds)).unwrap();
            let summary = meter.finish().unwrap();
            assert_eq!(
                total(&collector.seen(), "candle_meter.run.active"),
                Some(0.0)
            );
            assert_eq!(
                (summary.dropped_metric_points, summary.finding("export")),
                (0, None)
            );
        }
    });
}

#[test]
fn a_token_reaches_neither_a_message_nor_the_run_file() {
    for_each(&[Behaviour::Absent, Behaviour::Answers(401)], |collector| {
        let bench = Bench::new();
        let url = collector.url().replace("//", "//user:s3cret@") + "/s3cret?token=s3cret";
        let builder = bench.builder().otlp_endpoint(&url);
        let mut texts = vec![format!("{builder:?}")];
        let meter = builder.start().unwrap();
        let file = meter.run_dir().unwrap().join("rank-0.jsonl");
        train(&bench, &meter, 1);
        let summary = meter.finish().unwrap().to_string();
        assert!(summary.contains(&collector.url()), "{summary}");

        let mistyped = Meter::builder("test")
            .otlp_endpoint(url.replace("http", "htp"))
            .start();
        texts.extend([
            summary,
            fs::read_to_string(file).unwrap(),
            mistyped.unwrap_err().to_string(),
        ]);
        assert!(
            texts.iter().all(|text| !text.contains("s3cret")),
            "{texts:?}"
        );
    });
}

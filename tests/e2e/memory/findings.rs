//! Findings about memory that the account does not explain. Each goes away with its advice.

use candle_core::{Result, Tensor};
use candle_meter::{Instrumented, Meter, Summary, backward};
use candle_meter_tests::capped::live_bytes;
use candle_nn::Linear;

use super::{MIB, WIDTH, ones};
use crate::support::{Bench, assert_close, nap, on_manual_clock};

struct Model(Vec<Linear>);

impl Model {
    fn new(bench: &Bench) -> Self {
        let linear = |name| candle_nn::linear(WIDTH, WIDTH, bench.vb().pp(name)).unwrap();
        Self(["first", "second"].map(linear).into())
    }

    fn detached(&self) -> Self {
        let detach =
            |layer: &Linear| Linear::new(layer.weight().detach(), layer.bias().map(Tensor::detach));
        Self(self.0.iter().map(detach).collect())
    }

    /// Its graph is 16 times its input.
    fn forward(&self, x: &Tensor, is_marked: bool) -> Result<Tensor> {
        let mut x = x.clone();
        for (layer, activations) in self.0.iter().zip([2, 10]) {
            let body = || (0..activations).try_fold(x.apply(layer)?, |x, _| x.neg());
            x = if is_marked {
                candle_meter::layer("dense", body)
            } else {
                body()
            }?;
        }
        Ok(x)
    }

    fn train(&self, meter: &Meter, is_marked: bool) {
        for _ in 0..2 {
            let _step = meter.step();
            backward(
                &self
                    .forward(&ones(1), is_marked)
                    .unwrap()
                    .sum_all()
                    .unwrap(),
            )
            .unwrap();
        }
    }
}

fn codes(summary: &Summary) -> Vec<(&str, Option<&str>)> {
    let findings = summary.findings.iter();
    findings
        .map(|finding| (&*finding.code, finding.layer.as_deref()))
        .collect()
}

#[test]
fn an_evaluation_that_sets_the_peak_with_a_graph_is_a_finding() {
    on_manual_clock(|| {
        let evaluate = |is_marked, is_detached| {
            let bench = Bench::new();
            let (model, meter) = (
                Model::new(&bench),
                bench.builder().energy(false).start().unwrap(),
            );
            model.train(&meter, is_marked);
            let phase = meter.phase("validation");
            let evaluated = if is_detached {
                model.detached()
            } else {
                Model(model.0.clone())
            };
            let result = evaluated.forward(&ones(8), is_marked).unwrap();
            nap(100);
            drop((result, phase));
            model.train(&meter, is_marked);
            meter.finish().unwrap()
        };
        let marked = evaluate(true, false);
        assert_eq!(codes(&marked), [("unused-graph", Some("second"))]);
        let (memory, phase) = (
            marked.memory.clone().unwrap(),
            marked.phase("validation").unwrap(),
        );
        assert_eq!(phase.memory.unwrap().peak_bytes, memory.peak_bytes);
        assert_eq!(
            marked.phase("train").unwrap().memory.unwrap().peak_bytes,
            memory.training_peak_bytes
        );
        assert_close(Some(memory.peak_bytes as f64), (17 * 8 * MIB) as f64, 0.05);
        assert!(marked.to_string().contains("outside training"));

        assert_eq!(
            codes(&evaluate(false, false)),
            [("memory-outside-training", None)]
        );
        assert_eq!(codes(&evaluate(true, true)), []);
    });
}

#[test]
fn data_that_is_loaded_before_training_and_kept_is_no_finding() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let (model, meter) = (
            Model::new(&bench),
            bench.builder().energy(false).start().unwrap(),
        );
        let _data = ones(100);
        nap(100);
        model.train(&meter, true);
        // The data, and the buffers of the threads' products, whose size depends on the processor.
        let held_bytes = live_bytes();
        let summary = meter.finish().unwrap();
        assert_eq!(codes(&summary), []);
        assert_close(
            summary
                .memory
                .unwrap()
                .other_bytes
                .map(|bytes| bytes as f64),
            held_bytes as f64,
            0.03,
        );
    });
}

#[test]
fn results_that_are_stored_with_their_graphs_are_a_finding() {
    on_manual_clock(|| {
        let train = |is_detached, results| {
            let (encoder, bench) = (Model::new(&Bench::new()), Bench::new());
            let head = Instrumented::new(
                "head",
                candle_nn::linear(WIDTH, 1, bench.vb().pp("head")).unwrap(),
            );
            let encode = |_| {
                let result = encoder
                    .forward(&ones(1), false)
                    .unwrap()
                    .mean_keepdim(0)
                    .unwrap();
                if is_detached { result.detach() } else { result }
            };
            let cache: Vec<_> = (0..results).map(encode).collect();
            let meter = bench.builder().energy(false).start().unwrap();
            for result in cache.iter().cycle().take(4) {
                let _step = meter.step();
                backward(&result.apply(&head).unwrap().sum_all().unwrap()).unwrap();
            }
            meter.finish().unwrap()
        };
        let summary = train(false, 4);
        assert_eq!(codes(&summary), [("cached-graphs", Some("head"))]);
        assert!(
            summary.findings[0]
                .message
                .contains("32 B of results entered `head`, and kept 16.0 MiB"),
            "{summary}"
        );
        assert_eq!(codes(&train(true, 4)), []);
        assert_eq!(codes(&train(false, 1)), []);
    });
}

//! The live export, to a collector of the tests' own.

mod faults;
mod metrics;
mod providers;
mod traces;

use candle_core::Module;
use candle_meter::{Meter, layer};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use serde_json::json;

use crate::support::{Bench, input, nap, on_backward};

/// The step, its data, forward and backward parts, and two layers in both directions.
const SPANS_PER_STEP: usize = 8;

/// Steps of a linear layer inside a block. The data takes 1 ms. The block's own work takes 2 ms
/// forward and 5 backward, and the linear layer's 3 and 4.
fn train(bench: &Bench, meter: &Meter, steps: usize) {
    let linear = bench.linear("block.linear");
    for x in meter.data((0..steps).map(|_| (nap(1), input()).1)) {
        let step = meter.step();
        let y = layer("block", || {
            nap(2);
            let y = layer("linear", || {
                nap(3);
                on_backward(&linear.forward(&x)?, || nap(4))
            });
            on_backward(&y?.tanh()?, || nap(5))
        });
        candle_meter::backward(&y.unwrap().sum_all().unwrap()).unwrap();
        step.samples(2).loss(1.5);
    }
}

/// The attribute `candle_meter.NAME`, or null.
fn attribute(attributes: &[KeyValue], name: &str) -> serde_json::Value {
    fn plain(value: &Value) -> serde_json::Value {
        match value {
            Value::StringValue(text) => json!(text),
            Value::BoolValue(flag) => json!(flag),
            Value::IntValue(number) => json!(number),
            Value::DoubleValue(number) => json!(number),
            Value::ArrayValue(list) => list
                .values
                .iter()
                .flat_map(|item| &item.value)
                .map(plain)
                .collect(),
            other => panic!("{other:?}"),
        }
    }
    let found = attributes
        .iter()
        .find(|pair| pair.key.strip_prefix("candle_meter.") == Some(name));
    found
        .and_then(|pair| pair.value.as_ref()?.value.as_ref())
        .map(plain)
        .unwrap_or_default()
}

//! An invented run that learns. Each step takes a second for every 16 samples, at 100 W.

use serde_json::{Value, json};

const MS: u64 = 1_000_000;

#[derive(Clone, Copy)]
pub(crate) struct Learner {
    pub(crate) name: &'static str,
    pub(crate) minute: u32,
    pub(crate) batch: u64,
    pub(crate) seq: u64,
    /// The loss falls by this in each step, from 10. With NaN, it is not finite.
    pub(crate) rate: f64,
    pub(crate) threads: u32,
    /// What `head` takes in a step, besides its share for the samples.
    pub(crate) fixed_ms: u64,
}

pub(crate) const PLAIN: Learner = Learner {
    name: "learner",
    minute: 0,
    batch: 16,
    seq: 8,
    rate: 0.25,
    threads: 2,
    fixed_ms: 0,
};

impl Learner {
    /// It has 20 steps. After every fifth, it validates on two batches, whose mean loss is 1 above the step's.
    pub(crate) fn lines(self) -> String {
        let mut records = vec![
            json!({"run": {
                "format_version": 1, "name": self.name, "id": "id", "started": format!("2026-01-02T03:{:02}:00Z", self.minute),
                "device": "cpu", "clock": "host", "first_step": 0, "total_steps": 20, "tags": {"seed": (10 - self.minute).to_string()},
                "host": {"os": "linux", "arch": "x86_64", "threads": self.threads},
                "build": {"meter": "0.1.0", "debug": false, "candle_features": []},
            }}),
            json!({"sensor": {"name": "cpu", "hardware": "cpu", "basis": "measured", "scope": "process", "method": "RAPL", "resolution_ns": MS}}),
            json!({"layer": {"id": 1, "path": "body", "kind": "dense"}}),
            json!({"layer": {"id": 2, "path": "head", "kind": "dense"}}),
        ];
        let (half_ns, mut now) = (500 * MS * self.batch * self.seq / 128, 0);
        let step_ns = 2 * half_ns + self.fixed_ms * MS;
        let number = |value: f64| {
            if value.is_nan() {
                json!("NaN")
            } else {
                json!(value)
            }
        };
        let step = |phase: &str, index: u64, start_ns: u64, forward_ns: u64, values: Value| {
            json!({"step": {
                "index": index, "phase": phase, "training": phase == "train", "start_ns": start_ns, "data_basis": "measured",
                "parts": {"data_ns": 0, "forward_ns": forward_ns, "meter_ns": 0, "other_ns": 0}, "values": values,
            }})
        };
        for index in 0..20 {
            let loss = 10.0 - self.rate * (index + 1) as f64;
            let named = if index == 0 {
                json!({"learning_rate": number(self.rate)})
            } else {
                json!({})
            };
            let values = json!({"samples": self.batch, "tokens": self.batch * self.seq, "loss": number(loss), "named": named});
            let mut own = step("train", index, now, step_ns, values);
            let call = |layer: u32, ns: u64| json!({"layer": layer, "depth": 0, "own": {"forward_ns": ns}});
            own["step"]["calls"] = json!([call(1, half_ns), call(2, step_ns - half_ns)]);
            records.push(own);
            records.push(json!({"window": {"start_ns": now, "ticks_ns": [step_ns], "readings": [{"joules": step_ns as f64 / 1e7}]}}));
            now += step_ns;
            if index % 5 == 4 {
                for (samples, above) in [(3, 0.0), (1, 4.0)] {
                    let values = json!({"samples": samples, "loss": number(loss + above), "named": {"accuracy": number(1.0 - loss / 10.0)}});
                    records.push(step("validation", 0, now, 0, values));
                }
                records.push(
                    json!({"phase": {"path": "validation", "start_ns": now, "duration_ns": 0}}),
                );
            }
        }
        if self.rate.is_nan() {
            records.push(json!({"finding": {"code": "non-finite-loss", "step": 0, "message": "The loss became NaN."}}));
        }
        records.push(json!({"end": {"duration_ns": now, "finished": true}}));
        records.iter().map(|record| format!("{record}\n")).collect()
    }
}

//! One rank of an invented job on GPUs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

const MS: u64 = 1_000_000;

/// It runs for five seconds: one idle, then four steps of a second, which the host queues ten times
/// as fast. Its GPU draws 200 W and its processor 10 W.
#[derive(Clone, Copy)]
pub(crate) struct Rank {
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    pub(crate) host: &'static str,
    pub(crate) gpu: &'static str,
    /// `process` or `device`.
    pub(crate) cpu_scope: &'static str,
    /// The forward time of `block.mlp`. What that leaves of 400 ms goes on waiting for other ranks.
    pub(crate) mlp_ms: u64,
}

pub(crate) const ALONE: Rank = Rank {
    rank: 0,
    ranks: 1,
    host: "node-a",
    gpu: "GPU-1",
    cpu_scope: "process",
    mlp_ms: 100,
};

impl Rank {
    pub(crate) fn store(self, folder: &Path) {
        fs::create_dir_all(folder.join("run")).unwrap();
        fs::write(
            folder.join(format!("run/rank-{}.jsonl", self.rank)),
            self.lines(),
        )
        .unwrap();
    }

    pub(crate) fn lines(self) -> String {
        let mut records = vec![
            json!({"run": {
                "format_version": 1, "name": "made-up", "id": format!("id-{}", self.rank), "label": "made-up-7",
                "job": {"id": "7", "launcher": "slurm", "rank": self.rank, "ranks": self.ranks},
                "started": "2026-01-02T03:04:05Z", "device": "cuda:0", "clock": "device", "first_step": 0, "tags": {},
                "grid": {"pue": 1.0, "intensity": {"g_per_kwh": 360.0, "source": "a setting", "assumed": false}},
                "host": {"name": self.host, "os": "linux", "arch": "x86_64", "threads": 4},
                "build": {"meter": "0.1.0", "debug": false, "candle_features": []},
            }}),
            json!({"sensor": {"name": "cpu", "hardware": "cpu", "basis": "measured", "scope": self.cpu_scope, "method": "RAPL", "resolution_ns": 100 * MS}}),
            json!({"sensor": {"name": "gpu0", "hardware": "gpu", "uuid": self.gpu, "basis": "measured", "scope": "device", "method": "NVML", "resolution_ns": 100 * MS}}),
            json!({"layer": {"id": 0, "path": "(unowned)", "kind": "reserved"}}),
            json!({"layer": {"id": 1, "path": "block", "kind": "block", "parameters": 0}}),
            json!({"layer": {"id": 2, "parent": 1, "path": "block.mlp", "kind": "dense", "parameters": 20}}),
        ];
        for second in 0..5_u64 {
            records.extend(second.checked_sub(1).map(|index| self.step(index)));
            let gpu =
                json!({"joules": 200, "watts": [200, 200], "gpu": {"utilization_percent": 80}});
            let readings = json!([{"joules": 10}, gpu]);
            records.push(json!({"window": {"start_ns": second * 1000 * MS, "ticks_ns": [500 * MS, 500 * MS], "readings": readings}}));
        }
        records.push(json!({"end": {"duration_ns": 5000 * MS, "finished": true}}));
        records.iter().map(|record| format!("{record}\n")).collect()
    }

    fn step(self, index: u64) -> Value {
        let (start, mlp, wait) = ((index + 1) * 1000 * MS, self.mlp_ms, 400 - self.mlp_ms);
        let stretches = [
            ("data", 0, 100),
            ("forward", 1, 100),
            ("forward", 2, mlp),
            ("backward", 2, 300),
            ("backward", 1, 100),
            ("other", 0, wait),
        ];
        let parts = |unit: u64| json!({"data_ns": 100 * unit, "forward_ns": (100 + mlp) * unit, "backward_ns": 400 * unit, "meter_ns": 0, "other_ns": wait * unit});
        let times = |forward: u64, backward: u64| json!({"forward_ns": forward * MS, "backward_ns": backward * MS});
        let graph = json!({"nodes": 4, "activation_bytes": 2048, "shape": [8, 32], "dtype": "f32"});
        json!({"step": {
            "index": index, "phase": "train", "training": true, "data_basis": "measured",
            "start_ns": start - 500 * MS, "ran": [{"start_ns": start, "end_ns": start + 1000 * MS}],
            "parts": parts(MS), "host": parts(MS / 10),
            "values": {"samples": 8, "loss": 2.5, "named": {"rate": 0.5}},
            "calls": [
                {"layer": 0, "depth": 0, "own": times(0, 0)},
                {"layer": 1, "depth": 0, "own": times(100, 100)},
                {"layer": 2, "depth": 1, "own": times(mlp, 300), "graph": graph},
            ],
            "timeline": stretches.map(|(part, call, ms)| json!([part, call, ms * MS, ms * MS / 10])),
        }})
    }
}

"""Run files with round figures, which end about now, so that a query's right answer is known."""

import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from programs import cli
from servers import new_folder, stack

MS, SECOND, GIB = 10**6, 10**9, 2**30
SECONDS = 2400
END = int(time.time()) - 60
START = END - SECONDS
# The first minute goes on validation, whose steps must stay out of the training figures.
VALIDATION = 60
TROUBLE = SECONDS - 20 * 60


@dataclass
class Rank:
    """A step a second. Its `trouble` begins twenty minutes before the end, but `hung` at once."""

    gpu: str = "GPU-a"
    gpu_watts: int = 200
    mlp_ms: int = 100
    loss: float = 2.0
    trouble: str = ""

    def records(self, run, rank, ranks):
        yield (
            "run",
            {
                "format_version": 1,
                "name": "invented",
                "id": f"{run}-{rank}",
                "label": run,
                "job": {"rank": rank, "ranks": ranks},
                "started": datetime.fromtimestamp(START, UTC).isoformat(),
                "device": "cuda:0",
                "clock": "device",
                "first_step": 0,
                "total_steps": 2 * (SECONDS - VALIDATION),
                "tags": {},
                "grid": {
                    "pue": 1.5,
                    "intensity": {"g_per_kwh": 240, "source": "", "assumed": False},
                },
                "tariff": {"usd_per_hour": 4, "usd_per_kwh": 0.2},
                "host": {"name": "node", "os": "linux", "arch": "x86_64", "threads": 4},
                "build": {"meter": "0.1.0", "debug": False, "candle_features": []},
            },
        )
        sensor = {"method": "", "resolution_ns": 100 * MS}
        cpu = {
            "name": "cpu",
            "hardware": "cpu",
            "basis": "modelled",
            "scope": "process",
        }
        gpu = {
            "name": "gpu0",
            "hardware": "gpu",
            "basis": "measured",
            "scope": "device",
        }
        yield "sensor", sensor | cpu
        yield "sensor", sensor | gpu | {"uuid": self.gpu, "memory_bytes": 40 * GIB}
        yield "layer", {"id": 0, "path": "(unowned)", "kind": "reserved"}
        yield "layer", {"id": 1, "path": "block", "kind": "block"}
        yield "layer", {"id": 2, "parent": 1, "path": "block.mlp", "kind": "dense"}
        yield "dropped", {"steps": 2, "layer_calls": 5}
        yield "finding", {"code": "gradient-cut", "layer": "block", "message": "Cut."}
        norms = [[1, 0.5, 4, 0.5], [2, 2, 8, 0.25]]
        yield "health", {"step": 0, "cost_ns": 0, "layers": norms}
        index = 0
        for second in range(SECONDS):
            trouble = self.trouble if second >= TROUBLE else ""
            stretch = 2 if trouble == "slowed" else 1
            if self.trouble == "hung":
                pass
            elif second < VALIDATION:
                yield "step", self.validation_step(second)
            elif trouble != "stalled" and (second + 1) % stretch == 0:
                yield "step", self.step(index, second + 1 - stretch, stretch, trouble)
                index += 1
            yield "window", self.window(second, trouble)
            if second == VALIDATION:
                yield "forecast", self.forecast()
        yield (
            "end",
            {"duration_ns": SECONDS * SECOND, "finished": self.trouble != "failed"},
        )

    def forecast(self):
        def estimate(value):
            return {"value": value, "low": 0.75 * value, "high": 1.5 * value}

        return {
            "at_ns": VALIDATION * SECOND,
            "steps_done": 1,
            "duration_s": estimate(2 * SECONDS),
            "energy_j": estimate(3600 * self.gpu_watts),
            "kg_co2e": estimate(0.05),
            "score": {"steps": 10, "errors": 0.3, "covered": 9},
        }

    def validation_step(self, second):
        parts = {"data_ns": 0, "forward_ns": 300 * MS, "meter_ns": 0, "other_ns": 0}
        return {
            "index": second,
            "phase": "validation",
            "start_ns": second * SECOND,
            "training": False,
            "parts": parts,
            "data_basis": "measured",
            "values": {"samples": 64, "loss": 9.0},
        }

    def step(self, index, second, stretch, trouble):
        parts = {"data": 50, "forward": 100 + self.mlp_ms, "backward": 400}
        parts |= {"optimizer": 150, "meter": 0, "other": 300 - self.mlp_ms}
        owns = [(0, 0, 20), (0, 100, 80), (1, self.mlp_ms, 300)]
        step = {
            "index": index,
            "phase": "train",
            "start_ns": second * SECOND,
            "training": True,
            "slow": index == 100,
            "parts": {f"{part}_ns": stretch * ms * MS for part, ms in parts.items()},
            "data_basis": "measured",
            "values": {"samples": 8, "tokens": 256, "named": {"rate": 0.5}},
        }
        # A run that fails does so on its first NaN.
        is_last = second == SECONDS - 1
        is_nan = trouble == "diverged" or (trouble == "failed" and is_last)
        step["values"]["loss"] = "NaN" if is_nan else self.loss
        if index % 5 == 0:
            step["detail_cost_ns"] = 20 * MS
            step["calls"] = [
                {
                    "layer": layer,
                    "depth": depth,
                    "own": {"forward_ns": forward * MS, "backward_ns": backward * MS},
                }
                for layer, (depth, forward, backward) in enumerate(owns)
            ]
            step["operators"] = {"sums": self.operator_sums()}
        return step

    def operator_sums(self):
        times = [
            (0, "(untracked)", 0, 20),
            (1, "matmul", 60, 50),
            (1, "add", 40, 30),
            (2, "matmul", self.mlp_ms - 20, 200),
            (2, "my-op", 20, 100),
        ]
        by_layer = [
            [[layer, name], [1, forward * MS, backward * MS, 0, 0]]
            for layer, name, forward, backward in times
        ]
        return {"steps": 1, "by_layer": by_layer, "by_shape": []}

    def window(self, second, trouble):
        state = {
            "utilization_percent": self.gpu_watts // 4,
            "memory_used_bytes": 10 * GIB,
            "temperature_c": 70,
            "sm_clock_mhz": 1500,
            "power_limit_w": 400,
            "throttled_by": ["thermal"] if trouble == "hot" else ["power-cap"],
        }
        if second % 5 > 1:
            state["throttled_by"] = []
        return {
            "start_ns": second * SECOND,
            "ticks_ns": [SECOND],
            "readings": [{"joules": 10}, {"joules": self.gpu_watts, "gpu": state}],
            "process_cpu_ns": 1500 * MS,
            "sampler_cpu_ns": 1 * MS,
            "resident_bytes": 3 * GIB,
        }


def send(run, ranks, interval=None):
    folder = new_folder()
    for number, rank in enumerate(ranks):
        records = rank.records(run, number, len(ranks))
        lines = (json.dumps({kind: record}) + "\n" for kind, record in records)
        (folder / f"rank-{number}.jsonl").write_text("".join(lines))
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": f"{interval}000"} if interval else {}
    url = stack().collector.url
    cli("export", folder, "--to", "otlp", "--endpoint", url, **variables)
    # One at the start, one for the end, and by default four more in the first minute.
    points = 2 + (SECONDS // interval if interval else SECONDS // 60 + 4)
    active = f'candle_meter_run_active{{candle_meter_run="{run}"}}'
    stack().wait_for(f"sum(count_over_time({active}[2h]))", len(ranks) * points)

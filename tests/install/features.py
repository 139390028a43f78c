"""What each feature adds to a user's release build, in crates and in compile time.

It builds once from nothing with every feature that needs no toolkit, and gives each feature the
time of the crates that only it brings. So all the figures are from one run.
"""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

METER = Path(__file__).resolve().parents[2] / "sdk/meter"
MANIFEST = f"""
[package]
name = "newcomer"
edition = "2024"

[workspace]

[dependencies]
candle-core = "0.11"
candle-nn = "0.11"
candle-meter = {{ path = "{METER}", default-features = false, optional = true }}

[features]
meter = ["dep:candle-meter"]
"""
# Each row's features, and those that it is compared with.
ROWS = {
    "candle alone": ("", None),
    "the meter, with no feature": ("meter", ""),
    "nvml": ("meter candle-meter/nvml", "meter"),
    "tracing": ("meter candle-meter/tracing", "meter"),
    "otlp": ("meter candle-meter/otlp", "meter"),
    "otlp-grpc, beyond otlp": (
        "meter candle-meter/otlp-grpc",
        "meter candle-meter/otlp",
    ),
    "cuda, beyond candle's": ("meter candle-meter/cuda", "meter candle-nn/cuda"),
}


def cargo(folder, *arguments):
    variables = os.environ | {"CARGO_TARGET_DIR": str(folder / "target")}
    command = ["cargo", "--quiet", *arguments]
    return subprocess.check_output(command, cwd=folder, env=variables, text=True)


def crates(folder, features):
    if features is None:
        return set()
    tree = cargo(folder, "tree", "--edges=no-dev", "--prefix=none", f"-F{features},")
    return {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}


def compile_times(folder):
    everything = "-Fmeter,candle-meter/default,candle-meter/otlp-grpc"
    cargo(folder, "build", "--release", "--timings", everything)
    page = (folder / "target/cargo-timings/cargo-timing.html").read_text()
    seconds = Counter()
    for unit in json.loads(re.search(r"UNIT_DATA = (\[.*?\]);\n", page, re.DOTALL)[1]):
        seconds[unit["name"], f"v{unit['version']}"] += unit["duration"]
    return seconds


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "src").mkdir()
        (folder / "src/main.rs").write_text("fn main() {}")
        (folder / "Cargo.toml").write_text(MANIFEST)
        seconds = compile_times(folder)
        for name, (features, without) in ROWS.items():
            added = crates(folder, features) - crates(folder, without)
            time = sum(seconds[crate] for crate in added)
            slowest = sorted(added, key=seconds.__getitem__, reverse=True)[:8]
            names = ", ".join(f"{crate[0]} {seconds[crate]:.0f}" for crate in slowest)
            print(f"{name:28}{len(added):4} crates {time:5.0f} s   {names}")


if __name__ == "__main__":
    main()

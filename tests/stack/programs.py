"""The trainer and the command line, each with no variable but those that a test gives it."""

import json
import os
import signal
import subprocess
from pathlib import Path

from servers import new_folder, wait_until

PROGRAMS = Path(os.environ["PROGRAMS"])
GPU = "GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadae00"
GPU_WATTS = 250
SIMULATED_GPU = {
    "CANDLE_METER_NVML_LIB": str(PROGRAMS / "deps/libsimulated_nvml.so"),
    "CANDLE_METER_GPUS": GPU,
}


def cli(*arguments, **variables):
    command = [PROGRAMS / "candle-meter", *arguments]
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def trainer(steps, batch=2):
    sizes = ["--steps", str(steps), "--batch", str(batch), "--seq", "16"]
    return [PROGRAMS / "bert-trainer", *sizes, "--output", f"model-{batch}"]


class Training:
    def __init__(self, command, **variables):
        self.folder = new_folder()
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=variables,
                stdout=log,
                stderr=log,
            )

    def finish(self):
        assert self.process.wait(timeout=120) == 0, self.log()
        return self

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.finish()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return (self.folder / "log").read_text()

    def text(self, rank=0):
        files = self.folder.glob(f"meter-runs/*/rank-{rank}.jsonl")
        return "".join(file.read_text() for file in files)

    def records(self, kind, rank=0):
        whole_lines = self.text(rank).split("\n")[:-1]
        lines = map(json.loads, whole_lines)
        steps = (
            {"step": {"index": r["totals"][0]}} if "totals" in r else r for r in lines
        )
        return [r[kind] for r in steps if kind in r]

    def wait_for(self, kind, count):
        wait_until(lambda: len(self.records(kind)) >= count, f"{count} of {kind}")
        return self

    @property
    def run(self):
        return self.records("run")[0]["label"]

    def report(self):
        return json.loads(cli("report", self.folder / "meter-runs", "--format", "json"))

    def warnings(self):
        """The codes of those that concern the export."""
        codes = [finding["code"] for finding in self.report()["findings"]]
        return [code for code in codes if "export" in code]

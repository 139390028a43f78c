"""Ranks of the trainer under the real Open MPI and MPICH, on one host."""

import json
import os
import subprocess
import threading
import time
import unittest

from programs import GPU_WATTS, SIMULATED_GPU, Training, cli, trainer
from servers import new_folder, stack

PACKAGE_WATTS = 100
# mpirun listens on every interface, so it gets a network that has only loopback.
OFFLINE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-ec",
    'ip link set lo up; exec "$@"',
    "sh",
]


class Package:
    """A powercap tree with one processor, whose counter rises steadily."""

    def __init__(self):
        self.root, self.stopped = new_folder(), threading.Event()
        self.zone, self.began = self.root / "intel-rapl:0", time.monotonic()
        self.zone.mkdir()
        (self.zone / "name").write_text("package-0")
        (self.zone / "max_energy_range_uj").write_text(str(2**38))
        self.count()
        threading.Thread(target=self.keep_counting, daemon=True).start()

    def count(self):
        microjoules = 1e6 * PACKAGE_WATTS * (time.monotonic() - self.began)
        (self.zone / "next").write_text(str(int(microjoules)))
        (self.zone / "next").replace(self.zone / "energy_uj")

    def keep_counting(self):
        while not self.stopped.wait(0.01):
            self.count()


class Ranks(unittest.TestCase):
    def setUp(self):
        if subprocess.run([*OFFLINE, "true"], check=False).returncode != 0:
            self.skipTest("this user cannot make a network namespace")

    def launched(self, script):
        """Runs a script that starts the trainer as "$@". Gives the report on each run folder."""
        training = Training(
            [*OFFLINE, "sh", "-ec", script, "sh", *trainer(steps=4)],
            PATH=f"{os.environ['MPICH_BIN']}:{os.environ['PATH']}",
            RAYON_NUM_THREADS="1",
        ).finish()
        folders = (training.folder / "meter-runs").iterdir()
        return [json.loads(cli("report", run, "--format", "json")) for run in folders]

    def test_each_launch_of_mpich_has_one_folder(self):
        two_proxies = "mpiexec -launcher fork -hosts 127.0.0.1,127.0.0.2 -n 2"
        # gforker closes a rank's output at the first byte that is not ASCII.
        silent = """sh -c '"$@" >/dev/null 2>&1' sh"""
        for script, expected in [
            ('mpiexec -n 2 "$@"', [("mpich", [0, 1])]),
            ('mpiexec -n 2 "$@"; mpiexec -n 2 "$@"', [("mpich", [0, 1])] * 2),
            (f'{two_proxies} "$@"', [("mpich", [0, 0])]),
            (f'mpiexec.gforker -n 2 {silent} "$@"', [("pmi", [None, None])]),
        ]:
            jobs = [report["job"] for report in self.launched(script)]
            found = [
                (job["launcher"], [rank["local_rank"] for rank in job["ranks"]])
                for job in jobs
            ]
            self.assertEqual(found, expected, script)

    def test_launches_of_mpich_that_start_together_are_not_mixed(self):
        # The second launch has one more step, and runs between the ranks of the first.
        script = """
            mpiexec -n 2 sh -c 'until [ $PMI_RANK = 0 ] || [ -e over ]; do sleep 0.05; done
                "$@"; touch begun' sh "$@" &
            until [ -e begun ]; do sleep 0.05; done
            mpiexec -n 2 "$1" --steps 5 --batch 2 --seq 16 || true
            touch over
            wait $!
        """
        jobs = [report["job"] for report in self.launched(script)]
        steps = [[rank["steps"] for rank in job["ranks"]] for job in jobs]
        self.assertEqual(sorted(steps), [[4, 4], [5, 5]])

    def test_a_restart_that_one_node_counts_has_one_new_folder(self):
        script = """
            export WORLD_SIZE=2 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=job
            for restarts in 0 1; do
                RANK=0 TORCHELASTIC_RESTART_COUNT=0 "$@"
                RANK=1 TORCHELASTIC_RESTART_COUNT=$restarts "$@"
            done
        """
        jobs = [report["job"] for report in self.launched(script)]
        steps = [[rank["steps"] for rank in job["ranks"]] for job in jobs]
        self.assertEqual(steps, [[4, 4], [4, 4]])

    def test_the_slowed_rank_is_named_and_the_hardware_counts_once(self):
        package = Package()
        self.addCleanup(package.stopped.set)
        mpirun = [
            *OFFLINE,
            "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
        ]
        # Rank 1 has four times the work in a step. Both take about as long in all.
        fast, slow = trainer(steps=120, batch=4), trainer(steps=40, batch=16)
        training = Training(
            [*mpirun, "-n", "1", *fast, ":", "-n", "1", *slow],
            PATH=os.environ["PATH"],
            HOME=str(new_folder()),
            RAYON_NUM_THREADS="1",
            CANDLE_METER_POWERCAP_DIR=str(package.root),
            **SIMULATED_GPU,
        ).finish()

        report = training.report()
        job = report["job"]
        self.assertEqual((job["launcher"], job["size"]), ("open-mpi", 2))
        self.assertEqual([rank["local_rank"] for rank in job["ranks"]], [0, 1])
        self.assertEqual(job["straggler"], 1)
        text = cli("report", training.folder / "meter-runs")
        self.assertRegex(text, r"Rank 1 on \S+ is the straggler")
        self.assertIn(job["slow_layers"][0], [row["path"] for row in report["layers"]])

        joules = {
            part["name"]: part["joules"] for part in report["energy"]["components"]
        }
        self.assertEqual(sorted(joules), ["cpu", "gpu0", "ram"])
        seconds = [
            training.records("end", rank)[0]["duration_ns"] / 1e9 for rank in (0, 1)
        ]
        # Counted twice it would be at least half as much again.
        self.assertGreater(min(seconds), max(seconds) / 2)
        self.assertAlmostEqual(joules["gpu0"] / max(seconds) / GPU_WATTS, 1, delta=0.05)
        # Whatever else runs on this machine has a part of the processor too.
        self.assertTrue(
            0.3 < joules["cpu"] / max(seconds) / PACKAGE_WATTS < 1.1, joules
        )

        runs, collector = training.folder / "meter-runs", stack().collector.url
        cli("export", runs, "--to", "otlp", "--now", "--endpoint", collector)
        stack().wait_for_the_end(training.run, ranks=2)
        energy = f'hw_energy_joules_total{{candle_meter_run="{training.run}"}}'
        for store in stack().stores.values():
            stored = store.number(f"sum(max by (hw_id) (last_over_time({energy}[1h])))")
            self.assertAlmostEqual(stored / report["energy"]["total_j"], 1, places=9)

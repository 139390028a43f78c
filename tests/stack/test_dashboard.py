"""Every query of the dashboard and of the alert rules, on each real store."""

import json
import re
import time
import unittest

import invented
import yaml
from invented import END, GIB, SECONDS, START, Rank
from programs import GPU, GPU_WATTS, SIMULATED_GPU, Training, cli, trainer
from servers import GRAFANA, stack, wait_until

DASHBOARD = json.loads((GRAFANA / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if "targets" in panel}
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
RULES = yaml.safe_load((GRAFANA / "alerts.yaml").read_text())["groups"][0]["rules"]

# Two ranks share a GPU. The third has its own, and a slower layer.
JOB = [Rank(), Rank(), Rank(gpu="GPU-b", gpu_watts=300, mlp_ms=250, loss=5.0)]
ALERTS = {
    "TrainingSilent": set(),
    "TrainingFailed": {"failed"},
    "TrainingStalled": {"stalled", "hung"},
    "LossNotFinite": {"diverged", "failed"},
    "StepsSlowedDown": {"slowed"},
    "GpuTooHot": {"hot"},
}
TROUBLES = set().union(*ALERTS.values())
HOURS, GRAMS_PER_WH = SECONDS / 3600, 1.5 * 0.240
LAYERS = {"block.mlp": 0.45, "block": 0.18, "(unowned)": 0.02}
OPERATORS = {"matmul": 0.44, "my-op": 0.12, "add": 0.07, "(untracked)": 0.02}


def each(names, value):
    return dict.fromkeys(names, value)


GPUS, RANKS = ["GPU-a", "GPU-b"], ["rank 0", "rank 1", "rank 2"]
# What each panel shows at the end of the job, by the names in its legend.
EXPECTED = {
    "State": {"State": 1},
    "Done": {"Done": 0.5},
    "Step": {"Step": 1},
    "Loss": {"Loss": 3},
    "Energy": {"Energy": 530 * HOURS},
    "Emissions": {"Emissions": 530 * HOURS * GRAMS_PER_WH},
    "Costliest layer": {"block.mlp": 0.45},
    "Waiting for data": {"Waiting for data": 0.05},
    "Slow steps": {"Slow steps": 3},
    "Bad losses": {"Bad losses": 0},
    "Dropped": {"Dropped": 21},
    "Findings": {"gradient-cut block": 1},
    "Cost": {"Cost": HOURS * (4 + 0.530 * 1.5 * 0.2)},
    "Final cost": {"Final cost": 2 * HOURS * 4 + 0.200 * 1.5 * 0.2},
    "Time left": {"Time left": SECONDS},
    "Final energy": {"Final energy": 200},
    "Final emissions": {"Final emissions": 50},
    "Error on steps": {"Error on steps": 0.03},
    "Predicted time left": {"low": SECONDS / 2, "value": SECONDS, "high": 2 * SECONDS},
    "Predicted final energy": {"low": 150, "value": 200, "high": 300},
    "Parts of a step": {
        "data": 0.05,
        "forward": 0.25,
        "backward": 0.4,
        "optimizer": 0.15,
        "meter": 0,
        "other": 0.15,
    },
    # The percentile is interpolated in the bucket from 0.75 to 1 s.
    "Step time": {"mean": 1, "95th percentile": 0.9875},
    "Costliest layers": LAYERS,
    "Costliest layers over time": LAYERS,
    "Costliest operators": OPERATORS,
    "Costliest operators over time": OPERATORS,
    "Loss by phase": {"train": 3, "validation": 9},
    "Throughput": {"samples/s": 24, "tokens/s": 768},
    "Recorded values": {"rate": 0.5},
    "Largest gradient norms": {"block": 0.5, "block.mlp": 2},
    "Largest weight norms": {"block": 4, "block.mlp": 8},
    "Largest update ratios": {"block": 0.125, "block.mlp": 0.03125},
    "Power": {"gpu, measured": 500, "cpu, modelled": 30},
    "Energy so far": {"gpu": 500 * HOURS, "cpu": 30 * HOURS},
    "Emissions so far": {
        "gpu": 500 * HOURS * GRAMS_PER_WH,
        "cpu": 30 * HOURS * GRAMS_PER_WH,
    },
    "Utilization": {"GPU-a": 0.5, "GPU-b": 0.75},
    "GPU memory": each(GPUS, 0.25),
    "Power against the limit": {"GPU-a": 0.5, "GPU-b": 0.75},
    "Temperature": each(GPUS, 70),
    "SM clock": each(GPUS, 1.5e9),
    "Throttled": {"power-cap": 0.4},
    "Step time by rank": each(RANKS, 1),
    "Time in layers by rank": {"rank 0": 0.58, "rank 1": 0.58, "rank 2": 0.73},
    "Memory by rank": each(RANKS, 3 * GIB),
    "Processor by rank": each(RANKS, 1.5),
    "Overhead": {"training": 0.004, "sensors": 0.001},
    "Left out so far": {
        "dropped steps": 6,
        "dropped layer_calls": 15,
        "dropped spans": 0,
        "dropped metric_points": 0,
        "traces over the budget": 0,
    },
}


def filled(query, run):
    return query.replace("$run", run).replace("$__range", "3600s")


def shown(store, title, run, at):
    """A panel's figures at the right edge of a dashboard that spans an hour."""
    variable = VARIABLES["interval"]["query"].removeprefix("query_result")
    [(_, interval)] = store.instant(filled(variable, run), at)
    figures = {}
    for target in PANELS[title]["targets"]:
        query = filled(target["expr"], run)
        if "$__rate_interval" in query:
            # Grafana makes it four times the query's least step.
            assert target["interval"] == "${interval}s"
            query = query.replace("$__rate_interval", f"{4 * int(interval)}s")
        if target["instant"]:
            result = store.instant(query, at)
        else:
            result = [(labels, v[-1]) for labels, v in store.over(query, at, at, 5)]
        for labels, value in result:
            name = re.sub(
                r"{{(\w+)}}", lambda m, of=labels: of[m[1]], target["legendFormat"]
            )
            assert name not in figures, f"{title} has two series called {name}"
            figures[name] = value
    return figures


def firing(store, rule, at):
    """The runs for which the rule's condition has held for as long as it asks."""
    minutes = int(rule.get("for", "0m").removesuffix("m"))
    moments = (store.instant(rule["expr"], at - 60 * ago) for ago in range(minutes + 1))
    runs = [{labels["candle_meter_run"] for labels, _ in m} for m in moments]
    return set.intersection(*runs)


class Queries(unittest.TestCase):
    def check(self, figures, expected, tolerance=0.005):
        self.assertEqual(sorted(figures), sorted(expected))
        for name, value in expected.items():
            self.assertAlmostEqual(
                figures[name], value, delta=tolerance * value, msg=name
            )

    def on_each_store(self, cases, check):
        for name, store in stack().stores.items():
            for case in cases:
                with self.subTest(case, store=name):
                    check(store, case)


class InventedJob(Queries):
    @classmethod
    def setUpClass(cls):
        invented.send("healthy", JOB)
        invented.send("often", JOB, interval=5)
        invented.send("seldom", JOB, interval=400)
        for trouble in TROUBLES:
            invented.send(trouble, [Rank(gpu="GPU-c", gpu_watts=120, trouble=trouble)])

    def test_every_panel_shows_the_right_figures_during_the_run(self):
        self.assertEqual(sorted(PANELS), sorted(EXPECTED))
        self.on_each_store(
            PANELS,
            lambda store, title: self.check(
                shown(store, title, "often", END - 1), EXPECTED[title]
            ),
        )

    def test_a_longer_interval_changes_no_rate_and_raises_no_alert(self):
        def check(store, title):
            for run in ["healthy", "seldom"]:
                self.check(shown(store, title, run, END - 1), EXPECTED[title])

        # These are as old as the last export.
        totals = {"Predicted time left", "Energy so far", "Emissions so far"}
        charts = {title for title in PANELS if PANELS[title]["type"] == "timeseries"}
        self.on_each_store(["State", *sorted(charts - totals)], check)
        for store in stack().stores.values():
            for rule in RULES:
                for at in range(START + 60, END, 170):
                    self.assertNotIn("seldom", firing(store, rule, at), rule["alert"])

    def test_after_the_end_totals_stay_and_nothing_else_lingers(self):
        def check(store, title):
            figures = shown(store, title, "healthy", END + 300)
            if title == "State":
                self.check(figures, {"State": 0})
            elif PANELS[title]["type"] != "timeseries" or title.endswith("so far"):
                self.check(figures, EXPECTED[title])
            else:
                self.assertFalse(any(figures.values()), figures)

        self.on_each_store(PANELS, check)

    def test_a_run_that_did_not_finish_is_shown_as_failed(self):
        for store in stack().stores.values():
            self.check(shown(store, "State", "failed", END + 45), {"State": 3})

    def test_the_selector_offers_the_runs(self):
        call = re.fullmatch(r"label_values\((\w+), (\w+)\)", VARIABLES["run"]["query"])
        for store in stack().stores.values():
            parameters = {"match[]": call[1], "start": START, "end": END}
            runs = store.get(f"label/{call[2]}/values", **parameters)
            self.assertLessEqual({"healthy", *TROUBLES}, set(runs))

    def test_each_alert_fires_for_its_own_trouble_alone(self):
        rules = {rule["alert"]: rule for rule in RULES}
        self.assertEqual(sorted(rules), sorted(ALERTS))

        def check(store, name):
            times = range(START + 60, END + 900, 120)
            ours = {"healthy", *TROUBLES}
            fired = {at: firing(store, rules[name], at) & ours for at in times}
            self.assertEqual(set().union(*fired.values()), ALERTS[name])
            for at, runs in fired.items():
                if not START + invented.TROUBLE < at <= END + 600:
                    self.assertEqual(runs - {"hung"}, set(), f"{at - START} s in")

        self.on_each_store(rules, check)


class LiveTrainer(Queries):
    def start(self):
        variables = stack().collector.variables() | SIMULATED_GPU
        variables["CANDLE_METER_MACHINE"] = "gcp:a2-highgpu-1g"
        training = Training(trainer(steps=10**6), CANDLE_METER_DETAIL="4", **variables)
        self.addCleanup(training.kill)
        return training

    def test_every_panel_has_data_and_the_gpu_panels_the_simulated_cards(self):
        training = self.start().wait_for("window", 8).wait_for("step", 30)
        at = time.time()
        stack().wait_for_the_end(training.interrupt().run)
        expected = {
            "State": {"State": 1},
            "Utilization": {GPU: 0.9},
            "GPU memory": {GPU: 12 / 80},
            "Power against the limit": {GPU: GPU_WATTS / 400},
            "Temperature": {GPU: 61},
            "SM clock": {GPU: 1.41e9},
            "Throttled": {},
            "Findings": {},
        }

        def check(store, title):
            figures = shown(store, title, training.run, at)
            if title in expected:
                self.check(
                    figures, expected[title], tolerance=0.15 * ("Power" in title)
                )
            else:
                self.assertTrue(figures)

        self.on_each_store(PANELS, check)

    def test_a_killed_run_is_shown_as_silent_and_raises_its_alert(self):
        training = self.start().wait_for("run", 1)
        active = f'candle_meter_run_active{{candle_meter_run="{training.run}"}}'
        stack().wait_for(active, 1)
        training.kill()
        silent = next(rule for rule in RULES if rule["alert"] == "TrainingSilent")
        for store in stack().stores.values():
            self.assertNotIn(training.run, firing(store, silent, time.time()))
            later = time.time() + 150
            self.assertIn(training.run, firing(store, silent, later))
            self.check(shown(store, "State", training.run, later), {"State": 2})

    def test_a_killed_run_that_is_sent_afterwards_is_silent_too(self):
        training = Training(trainer(steps=10**6)).wait_for("step", 1)
        training.kill()
        runs, collector = training.folder / "meter-runs", stack().collector.url
        cli("export", runs, "--to", "otlp", "--endpoint", collector)
        done = f'candle_meter_run_steps_done{{candle_meter_run="{training.run}"}}'
        stack().wait_for(f"last_over_time({done}[1h])", training.report()["steps"])
        for store in stack().stores.values():
            self.check(
                shown(store, "State", training.run, time.time() + 200), {"State": 2}
            )

    def test_prometheus_loads_the_rules_as_they_are_provisioned(self):
        def health():
            groups = stack().prometheus.get("rules")["groups"]
            return {r["name"]: r["health"] for group in groups for r in group["rules"]}

        wait_until(lambda: "unknown" not in health().values(), "the rules to be run")
        self.assertEqual(health(), each([rule["alert"] for rule in RULES], "ok"))

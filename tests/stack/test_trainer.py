"""The BERT trainer, through a real collector, against its own run file."""

import unittest
from collections import Counter
from datetime import datetime
from itertools import pairwise

from programs import GPU, SIMULATED_GPU, Training, cli, trainer
from receiver import PROTOCOLS, attributes
from servers import stack, wait_until

PARTS = ["data", "forward", "backward", "optimizer"]
PARENT_TRACE, PARENT_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
EVERY_STEP = {"CANDLE_METER_DETAIL": "all", **SIMULATED_GPU}


def unix_nanos(timestamp):
    seconds, _, fraction = timestamp.removesuffix("Z").partition(".")
    whole = int(datetime.fromisoformat(f"{seconds}Z").timestamp())
    return whole * 10**9 + int(fraction.ljust(9, "0"))


def duration(span):
    return span.end_time_unix_nano - span.start_time_unix_nano


class Trainer(unittest.TestCase):
    def traces(self, training):
        """Each step of the run file, with its span and the spans inside that."""
        steps, run = training.records("step"), training.run
        receiver = stack().receiver
        wait_until(lambda: len(receiver.traces(run)) >= len(steps), "the traces")
        stack().wait_for_the_end(run)
        traces = sorted(receiver.traces(run), key=lambda t: t[0].start_time_unix_nano)
        return [(step, *trace) for step, trace in zip(steps, traces, strict=True)]

    def check_traces(self, training):
        started = unix_nanos(training.records("run")[0]["started"])
        layers = {layer["id"]: layer for layer in training.records("layer")}
        for step, root, spans in self.traces(training):
            said = attributes(root)
            self.assertEqual(said["candle_meter.step.index"], step["index"])
            self.assertEqual(said["candle_meter.phase"], step["phase"])
            self.assertEqual(said["candle_meter.rank"], 0)
            ran = step.get("ran", [step])
            self.assertEqual(root.start_time_unix_nano, started + ran[0]["start_ns"])
            if "ran" in step:
                self.assertEqual(root.end_time_unix_nano, started + ran[-1]["end_ns"])
            else:
                self.assertEqual(duration(root), sum(step["parts"].values()))
            self.check_tree(root, spans, layers)
            self.check_times(step, root, spans, layers)

    def check_tree(self, root, spans, layers):
        by_id = {span.span_id: span for span in spans}
        self.assertEqual(len(by_id), len(spans))
        outer = {
            layer["path"]: layers[layer["parent"]]["path"]
            for layer in layers.values()
            if layer["parent"] is not None
        }
        children = {}
        for span in spans:
            if span is root:
                continue
            parent, part = (
                by_id[span.parent_span_id],
                attributes(span)["candle_meter.part"],
            )
            expected = "step" if span.name == part else outer.get(span.name, part)
            self.assertEqual(parent.name, expected)
            children.setdefault(parent.span_id, []).append(span)
        for parent, inside in children.items():
            times = sorted(
                (s.start_time_unix_nano, s.end_time_unix_nano) for s in inside
            )
            edges = [
                by_id[parent].start_time_unix_nano,
                *(edge for pair in times for edge in pair),
                by_id[parent].end_time_unix_nano,
            ]
            self.assertTrue(all(a <= b for a, b in pairwise(edges)), by_id[parent].name)

    def check_times(self, step, root, spans, layers):
        """What the spans leave for each layer's own is the run file's, to the nanosecond."""
        names = {span.span_id: span.name for span in spans}
        whole, own = Counter(), Counter()
        for span in spans:
            if span is not root:
                part = attributes(span)["candle_meter.part"]
                whole[span.name] += duration(span)
                own[span.name, part] += duration(span)
                own[names[span.parent_span_id], part] -= duration(span)
        for part in PARTS:
            self.assertEqual(whole[part], step["parts"].get(f"{part}_ns", 0), part)
        expected = Counter()
        for call in step["calls"][1:]:
            for part in ["forward", "backward"]:
                path = layers[call["layer"]]["path"]
                expected[path, part] += call["own"].get(f"{part}_ns", 0)
        self.assertGreater(len(expected), 20)
        self.assertEqual({key: own[key] for key in expected}, dict(expected))

    def check_totals(self, training):
        report, of_run = training.report(), f'candle_meter_run="{training.run}"'
        gpu = next(part for part in report["energy"]["components"] if part["gpu"])
        for name, store in stack().stores.items():
            for series, expected in [
                (f"hw_energy_joules_total{{{of_run}}}", report["energy"]["total_j"]),
                (f'hw_energy_joules_total{{{of_run}, hw_id="{GPU}"}}', gpu["joules"]),
                (
                    f"candle_meter_emissions_grams_total{{{of_run}}}",
                    1e3 * report["emissions"]["kg_co2e"],
                ),
                (
                    f"candle_meter_step_duration_seconds_count{{{of_run}}}",
                    len(training.records("step")),
                ),
            ]:
                stored = store.number(f"sum(last_over_time({series}[1h]))")
                self.assertAlmostEqual(stored / expected, 1, 9, f"{series} in {name}")

    def check_operators(self, training):
        """A training step's operators add up to its layers, in a bounded number of series."""
        of_run = f'candle_meter_run="{training.run}", candle_meter_step_kind="training"'
        operators = f"candle_meter_operator_time_seconds_total{{{of_run}}}"
        layers = f"candle_meter_layer_time_seconds_total{{{of_run}}}"
        for name, store in stack().stores.items():
            whole, parts = (
                store.number(f"sum(last_over_time({series}[1h]))")
                for series in [layers, operators]
            )
            self.assertAlmostEqual(parts / whole, 1, 6, name)
            count = store.number(f"count(last_over_time({operators}[1h]))")
            self.assertTrue(2 * 10 < count <= 2 * 33, count)

    def test_a_live_run_arrives_whole_over_each_protocol(self):
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                training = Training(
                    trainer(steps=12),
                    **stack().collector.variables(protocol),
                    **EVERY_STEP,
                    TRACEPARENT=f"00-{PARENT_TRACE}-{PARENT_SPAN}-01",
                ).finish()
                self.assertEqual(training.warnings(), [])
                self.check_traces(training)
                self.check_totals(training)
                self.check_operators(training)

                _, root, spans = self.traces(training)[5]
                links = [(to.trace_id.hex(), to.span_id.hex()) for to in root.links]
                self.assertEqual(links, [(PARENT_TRACE, PARENT_SPAN)])
                said = attributes(next(s for s in spans if s.name.endswith("query")))
                self.assertEqual(said["candle_meter.shape"][:2], [2, 16])
                self.assertGreater(said["candle_meter.activation_bytes"], 0)
                self.assertGreater(said["candle_meter.energy_j"], 0)

    def test_a_stored_run_arrives_as_a_live_one_would(self):
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                training = Training(trainer(steps=12), **EVERY_STEP).finish()
                variables = stack().collector.variables(protocol)
                cli(
                    "export",
                    training.folder / "meter-runs",
                    "--to",
                    "otlp",
                    **variables,
                )
                self.check_traces(training)
                self.check_totals(training)
                self.check_operators(training)

    def test_the_export_resumes_when_the_collector_is_back(self):
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                collector, receiver = stack().new_collector(), stack().receiver
                variables = collector.variables(protocol) | SIMULATED_GPU
                training = Training(trainer(steps=10**6), **variables)
                self.addCleanup(training.kill)
                run = training.wait_for("run", 1).run
                wait_until(lambda r=receiver, run=run: r.traces(run), "a trace")
                collector.kill()
                wait_until(training.warnings, "a warning")
                before = len(receiver.traces(run))
                collector.start()
                wait_until(
                    lambda r=receiver, run=run, n=before: len(r.traces(run)) > n, "more"
                )

                report = training.interrupt().report()
                self.assertEqual(training.warnings(), ["export"])
                self.assertTrue(report["complete"])
                self.assertEqual((report["dropped"], report["dropped_spans"]), (0, 0))
                stack().wait_for_the_end(run)
                self.check_totals(training)
                collector.kill()

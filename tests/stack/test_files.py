"""The files of integrations/grafana, against their makers' own checkers."""

import json
import re
import shutil
import subprocess
import unittest
from itertools import combinations
from pathlib import Path
from urllib.parse import unquote

from programs import Training, trainer
from receiver import attributes
from servers import GRAFANA, new_folder, stack, wait_until

DASHBOARD = (GRAFANA / "dashboard.json").read_text()


def run(*command, cwd=GRAFANA):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def schema_errors(dashboard):
    folder = new_folder()
    (folder / "node_modules").symlink_to(Path(shutil.which("tsc")).parents[1])
    types = Path(__file__).with_name("schema.ts").read_text()
    (folder / "check.ts").write_text(f"{types}\nconst it: Checked = {dashboard};")
    options = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve"]
    done = run("tsc", *options, "--target", "esnext", "check.ts", cwd=folder)
    return done.returncode and done.stdout + done.stderr


class Files(unittest.TestCase):
    def test_the_dashboard_passes_grafanas_schema_and_a_wrong_one_does_not(self):
        self.assertEqual(schema_errors(DASHBOARD), 0)
        for right, wrong in [
            ('"colorMode"', '"colourMode"'),
            ('"absolute"', '"exact"'),
        ]:
            self.assertIn(
                wrong[1:-1], schema_errors(DASHBOARD.replace(right, wrong, 1))
            )

    def test_no_panel_covers_another_or_shares_its_id(self):
        def cells(panel):
            x, y, w, h = (panel["gridPos"][key] for key in "xywh")
            self.assertLessEqual(x + w, 24)
            return {(x + i, y + j) for i in range(w) for j in range(h)} | {panel["id"]}

        for a, b in combinations(json.loads(DASHBOARD)["panels"], 2):
            self.assertFalse(cells(a) & cells(b), (a["title"], b["title"]))

    def test_the_links_to_traces_name_attributes_that_steps_have(self):
        training = Training(trainer(steps=2), **stack().collector.variables()).finish()
        wait_until(lambda: stack().receiver.traces(training.run), "a trace")
        step, _ = stack().receiver.traces(training.run)[0]
        for link in json.loads(DASHBOARD)["links"]:
            panes = json.loads(unquote(link["url"].partition("panes=")[2]))
            names = set(
                re.findall(r"span\.([\w.]+)", panes["a"]["queries"][0]["query"])
            )
            self.assertIn("candle_meter.run", names)
            self.assertLessEqual(names, set(attributes(step)))

    def test_promtool_accepts_the_rules(self):
        done = run("promtool", "check", "rules", "--lint-fatal", "alerts.yaml")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_the_compose_file_is_valid_mounts_real_files_and_stays_on_loopback(self):
        done = run("docker-compose", "config", "--format", "json")
        self.assertEqual(done.returncode, 0, done.stderr)
        services = json.loads(done.stdout)["services"].values()
        volumes = [volume for service in services for volume in service["volumes"]]
        mounted = {Path(v["source"]) for v in volumes if v["type"] == "bind"}
        files = {path for path in GRAFANA.rglob("*.*") if path.name != "compose.yaml"}
        self.assertEqual(mounted, files)
        ports = [port for service in services for port in service.get("ports", [])]
        self.assertEqual({port["host_ip"] for port in ports}, {"127.0.0.1"})

"""candle-meter and codecarbon on one emissions.csv. Only the offline tracker runs."""

import csv
import json
import os
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from codecarbon import OfflineEmissionsTracker, OutputMethod

PROGRAMS = Path(os.environ["PROGRAMS"])
CONFIG = "[codecarbon]\ncountry_iso_code = FRA\npue = 1.25\nproject_name = shared\n"


class SharedFile(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        # Both programs read their settings here, and none from the real home folder.
        os.chdir(folder.name)
        os.environ["HOME"] = folder.name
        Path(".codecarbon.config").write_text(CONFIG)

    def train(self, **variables):
        arguments = ["--steps", "2", "--batch", "2", "--seq", "8", "--output", "model"]
        variables = {"CANDLE_METER_EMISSIONS_CSV": "emissions.csv", **variables}
        return subprocess.Popen(
            [PROGRAMS / "bert-trainer", *arguments],
            env={**os.environ, "CANDLE_METER_QUIET": "1", **variables},
            stderr=subprocess.DEVNULL,
        )

    def track(self, **settings):
        tracker = OfflineEmissionsTracker(
            log_level="error", output_methods=[OutputMethod.CSV], **settings
        )
        tracker.start()
        time.sleep(0.5)
        tracker.stop()

    def rows(self):
        self.assertEqual(
            [path.name for path in Path().glob("*.csv*")], ["emissions.csv"]
        )
        with open("emissions.csv", newline="") as file:
            rows = list(csv.DictReader(file))
        for row in rows:
            self.assertEqual((len(row), None in row.values()), (38, False))
        return rows

    def writers(self):
        return [row["codecarbon_version"].split()[0] for row in self.rows()]

    def test_codecarbon_appends_to_our_file(self):
        self.assertEqual(self.train().wait(), 0)
        self.track()
        self.assertEqual(self.writers(), ["candle-meter", "3.3.3"])

    def test_several_of_our_processes_append_to_its_file(self):
        self.track()
        trainers = [self.train() for _ in range(3)]
        self.assertEqual([trainer.wait() for trainer in trainers], [0, 0, 0])
        self.track(on_csv_write="update")
        self.assertEqual(self.writers(), ["3.3.3", *["candle-meter"] * 3, "3.3.3"])

    def test_its_settings_mean_the_same_to_both(self):
        self.assertEqual(self.train().wait(), 0)
        self.track()
        ours, theirs = self.rows()
        for column in ["project_name", "country_name", "country_iso_code", "pue"]:
            self.assertEqual(ours[column], theirs[column])

    def test_the_same_energy_and_intensity_give_the_same_emissions(self):
        self.assertEqual(self.train().wait(), 0)
        stored = next(Path("meter-runs").glob("*/rank-0.jsonl"))
        header = json.loads(stored.read_text().splitlines()[0])
        for settings, flags in [
            ({}, []),
            ({"country_iso_code": "POL"}, ["--country", "Poland"]),
            ({"country_iso_code": "CAN", "region": "alberta"}, ["--region", "alberta"]),
            ({"force_carbon_intensity_g_co2e_kwh": 123.4}, ["--intensity", "123.4"]),
        ]:
            self.track(**settings)
            theirs = self.rows()[-1]
            joules = float(theirs["energy_consumed"]) * 3.6e6 / float(theirs["pue"])
            sensor = {"name": "cpu", "hardware": "cpu", "basis": "measured"}
            sensor |= {"scope": "device", "method": "", "resolution_ns": 1}
            window = {"start_ns": 0, "ticks_ns": [10**9]}
            window |= {"readings": [{"joules": joules}]}
            records = [header, {"sensor": sensor}, {"window": window}]
            Path("same.jsonl").write_text(
                "".join(json.dumps(r) + "\n" for r in records)
            )
            export = [PROGRAMS / "candle-meter", "export", "--to", "codecarbon"]
            table = subprocess.run(
                [*export, "same.jsonl", *flags],
                capture_output=True,
                text=True,
                check=True,
            )
            ours = next(csv.DictReader(table.stdout.splitlines()))
            for column in ["energy_consumed", "emissions"]:
                ratio = float(ours[column]) / float(theirs[column])
                self.assertAlmostEqual(ratio, 1, places=9, msg=f"{column} {flags}")


if __name__ == "__main__":
    unittest.main()

"""The real servers, on loopback.

collector (rotel) ─┬─► receiver.py, which keeps the spans
                   └─► vmagent ─► Prometheus and VictoriaMetrics

Debian builds Prometheus without its OTLP receiver, so vmagent stands in front of it.
"""

import atexit
import functools
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from importlib.util import find_spec
from pathlib import Path

from receiver import Receiver

GRAFANA = Path(__file__).parents[2] / "integrations/grafana"
SCRATCH = tempfile.TemporaryDirectory()
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def new_folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {what}")
        time.sleep(0.1)


class Server:
    def __init__(self, ports, *command):
        self.ports, self.command, self.folder = ports, command, new_folder()
        self.url = f"http://127.0.0.1:{ports[0]}"
        self.start()
        atexit.register(self.kill)

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdout=log, stderr=log
            )
        wait_until(self.is_listening, self.command[0])

    def is_listening(self):
        if self.process.poll() is not None:
            raise RuntimeError((self.folder / "log").read_text())
        for port in self.ports:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) != 0:
                    return False
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()


class Store(Server):
    """It answers PromQL. A result maps each series' labels to its value or values."""

    def get(self, path, **parameters):
        query = urllib.parse.urlencode({"nocache": 1, **parameters})
        try:
            with DIRECT.open(f"{self.url}/api/v1/{path}?{query}") as answer:
                return json.load(answer)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def instant(self, query, at=None):
        result = self.get("query", query=query, time=at or time.time())["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def over(self, query, start, end, step):
        data = self.get("query_range", query=query, start=start, end=end, step=step)
        return [
            (series["metric"], [float(value) for _, value in series["values"]])
            for series in data["result"]
        ]

    def number(self, query):
        return next((value for _, value in self.instant(query)), None)


class Collector(Server):
    def __init__(self, spans_url, metrics_url):
        http, grpc = free_port(), free_port()
        super().__init__(
            [http, grpc],
            Path(find_spec("rotel").origin).with_name("rotel-agent"),
            "start",
            f"--otlp-http-endpoint=127.0.0.1:{http}",
            f"--otlp-grpc-endpoint=127.0.0.1:{grpc}",
            # It loses the resource of a batch that it splits, which makes a second series.
            "--batch-max-size=100000000",
            "--otlp-exporter-protocol=http",
            f"--otlp-exporter-endpoint={spans_url}",
            f"--otlp-exporter-metrics-endpoint={metrics_url}",
        )

    def variables(self, protocol="http/protobuf"):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.ports[protocol == 'grpc']}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
        }


class Stack:
    def __init__(self):
        strict, victoria, agent = free_port(), free_port(), free_port()
        # Side by side, as the compose file mounts them.
        settings = new_folder()
        shutil.copy(GRAFANA / "provisioning/prometheus.yaml", settings)
        shutil.copy(GRAFANA / "alerts.yaml", settings)
        self.prometheus = Store(
            [strict],
            "prometheus",
            f"--web.listen-address=127.0.0.1:{strict}",
            f"--config.file={settings}/prometheus.yaml",
            "--storage.tsdb.path=data",
            "--web.enable-remote-write-receiver",
        )
        self.victoria = Store(
            [victoria],
            "victoria-metrics",
            f"-httpListenAddr=127.0.0.1:{victoria}",
            "-storageDataPath=data",
            "-search.latencyOffset=1ms",
        )
        self.stores = {"Prometheus": self.prometheus, "VictoriaMetrics": self.victoria}
        self.agent = Server(
            [agent],
            "vmagent",
            f"-httpListenAddr=127.0.0.1:{agent}",
            "-opentelemetry.usePrometheusNaming",
            "-remoteWrite.tmpDataPath=data",
            "-remoteWrite.forcePromProto",
            "-remoteWrite.flushInterval=200ms",
            "-remoteWrite.queues=1",
            *(f"-remoteWrite.url={s.url}/api/v1/write" for s in self.stores.values()),
        )
        self.receiver = Receiver()
        self.collector = self.new_collector()

    def new_collector(self):
        metrics = f"{self.agent.url}/opentelemetry/v1/metrics"
        return Collector(self.receiver.urls["http/protobuf"], metrics)

    def wait_for(self, query, number):
        def is_there():
            DIRECT.open(f"{self.victoria.url}/internal/force_flush").close()
            return all(store.number(query) == number for store in self.stores.values())

        wait_until(is_there, f"{query} to be {number}")

    def wait_for_the_end(self, run, ranks=1):
        active = f'candle_meter_run_active{{candle_meter_run="{run}"}}'
        self.wait_for(f"count(last_over_time({active}[1h]) == 0)", ranks)


@functools.cache
def stack():
    return Stack()

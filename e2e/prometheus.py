"""A real Prometheus on loopback, and the chart's dashboards and alerts run against it."""

import json
import math
import re
import subprocess
from contextlib import suppress

import httpx

from e2e.cluster import free_ports


class Prometheus:
    def __init__(self, folder, targets):
        """`targets` maps each HOST:PORT to its labels."""
        [port] = free_ports(1)
        groups = [{"targets": [target], "labels": labels} for target, labels in targets.items()]
        job = {"job_name": "baton", "scrape_interval": "1s", "static_configs": groups}
        config = {"scrape_configs": [job]}
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        self._url = f"http://127.0.0.1:{port}/api/v1/query"
        with (folder / "prometheus.log").open("w") as log:
            self._process = subprocess.Popen(
                [
                    "prometheus",
                    f"--config.file={folder}/prometheus.yaml",
                    f"--storage.tsdb.path={folder}/series",
                    f"--web.listen-address=127.0.0.1:{port}",
                ],
                stderr=log,
            )
        self._http = httpx.Client(trust_env=False, timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def query(self, expression):
        """The values of the series that have a number. There are none while Prometheus starts."""
        with suppress(httpx.ConnectError):
            reply = self._http.get(self._url, params={"query": expression})
            if reply.status_code != 503:
                assert reply.is_success, f"{expression}: {reply.text}"
                values = (float(series["value"][1]) for series in reply.json()["data"]["result"])
                return [value for value in values if math.isfinite(value)]
        return []

    def unanswered(self, dashboards, rules):
        """The dashboards' queries, and the series that the alerts read, which return nothing."""
        queries = [
            target["expr"].replace("$__rate_interval", "1m")
            for text in dashboards["data"].values()
            for panel in json.loads(text)["panels"]
            for target in panel["targets"]
        ]
        alerts = [rule["expr"] for group in rules["spec"]["groups"] for rule in group["rules"]]
        series = re.findall(r"baton_\w+\{.*?\}", " ".join(alerts))
        assert queries and series
        return [query for query in queries + series if not self.query(query)]

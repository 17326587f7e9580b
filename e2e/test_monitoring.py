"""A real Prometheus on a local cluster. `test_kubernetes.py` does the same through PodMonitors."""

import re

from prometheus_client.parser import text_string_to_metric_families

from e2e.cluster import wait_for
from e2e.prometheus import Prometheus
from tests.checkpoints import random_prompt
from tests.deploy.programs import ROOT, need, render, run


def test_every_dashboard_and_alert_finds_its_data_under_load(tiny_cluster, tmp_path):
    need("prometheus")
    objects = render({"monitoring": {"enabled": True}})
    shipped = objects["ConfigMap", "blue-dashboards"], objects["PrometheusRule", "blue"]
    target = {f"127.0.0.1:{tiny_cluster.http_port}": {"namespace": "llm", "release": "blue"}}
    seeds = iter(range(7000, 1 << 20))

    def answered():
        tiny_cluster.complete(random_prompt(70, next(seeds)), max_tokens=8, ignore_eos=True)
        return not prometheus.unanswered(*shipped)

    with Prometheus(tmp_path, target) as prometheus:
        wait_for(answered, lambda: f"data for {prometheus.unanswered(*shipped)}", poll_s=0.3)
        [moved] = prometheus.query("sum(rate(baton_kv_transfer_bytes_total[1m]))")
        assert moved > 0


def test_the_metrics_pass_promtool_and_are_the_documented_ones(tiny_cluster):
    need("promtool")
    page = tiny_cluster.http.get("/metrics").text
    run("promtool", "check", "metrics", stdin=page)
    served = {
        family.name + "_total" * (family.type == "counter")
        for family in text_string_to_metric_families(page)
        if not family.name.endswith("_created")
    }
    documented = re.findall(r"^\| `(baton_\w+)", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert served == set(documented)

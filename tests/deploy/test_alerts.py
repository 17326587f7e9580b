"""promtool runs the rendered alerts on a healthy hour, and on one with each fault."""

import json

import pytest

from tests.deploy.programs import need, render, run

# Samples a minute apart: `a+bx60` starts at a, and rises by b.
HEALTHY = {
    "baton_router_ready{}": "1x60",
    'baton_requests_total{outcome="ok"}': "0+100x60",
    'baton_requests_total{outcome="invalid_request"}': "0+20x60",
    'baton_requests_total{outcome="unavailable"}': "0+1x60",
    'baton_requests_total{outcome="rate_limit_exceeded"}': "0+2x60",
    "baton_good_requests_total{}": "0+95x60",
    "baton_controller_acting{}": "1x27 0 1x31",
    'baton_desired_workers{role="prefill"}': "1x60",
    'baton_desired_workers{role="decode"}': "2x60",
    "baton_linked_workers{}": "3x24 2x9 3x25",
    'baton_failovers_total{cause="lost"}': "0x26 9x33",
    'baton_failovers_total{cause="draining"}': "0+5x60",
    "baton_preemptions_total{}": "0+1x60",
    "baton_leases_reaped_total{}": "0x26 3x33",
    'baton_kv_link_bytes_per_second{worker="w1"}': "40000000000x60",
}
FAULTS = {
    "BatonDown": ("baton_router_ready{}", "1x10 0x49"),
    "BatonRequestsFailing": ('baton_requests_total{outcome="unavailable"}', "0+5x60"),
    "BatonRefusingRequests": ('baton_requests_total{outcome="rate_limit_exceeded"}', "0+20x60"),
    "BatonTargetsMissed": ("baton_good_requests_total{}", "0+80x60"),
    "BatonNoController": ("baton_controller_acting{}", "1x10 0x49"),
    "BatonWorkersMissing": ("baton_linked_workers{}", "2x60"),
    "BatonWorkersFailing": ('baton_failovers_total{cause="lost"}', "0+2x60"),
    "BatonKvCacheFull": ("baton_preemptions_total{}", "0+30x60"),
    "BatonLeasesReaped": ("baton_leases_reaped_total{}", "0+1x60"),
    "BatonSlowLink": ('baton_kv_link_bytes_per_second{worker="w1"}', "500000000x60"),
}


def series(values, release="blue"):
    labels = f'{{namespace="llm",release="{release}",'
    return [{"series": name.replace("{", labels), "values": text} for name, text in values.items()]


def case(name, inputs, firing):
    samples = [
        {"labels": f'{{alertname="{alert}",release="blue"}}', "value": 1} for alert in firing
    ]
    check = {
        "expr": 'count by (alertname, release) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
    }
    tests = [check | {"exp_samples": samples}]
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": tests}


@pytest.fixture
def rules(tmp_path):
    need("promtool")
    spec = render({"monitoring": {"enabled": True}})["PrometheusRule", "blue"]["spec"]
    (tmp_path / "rules.yaml").write_text(json.dumps(spec))
    return [rule for group in spec["groups"] for rule in group["rules"]]


def test_each_alert_fires_for_its_own_fault_and_release_alone(rules, tmp_path):
    assert {rule["alert"] for rule in rules} == FAULTS.keys()
    run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    cases = [
        case("healthy", series(HEALTHY), []),
        case(
            "another release",
            series(HEALTHY) + series(HEALTHY | dict(FAULTS.values()), "green"),
            [],
        ),
        case("no router at all", [], ["BatonDown"]),
        *(case(alert, series(HEALTHY | dict([fault])), [alert]) for alert, fault in FAULTS.items()),
    ]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": cases}))
    run("promtool", "test", "rules", tmp_path / "tests.yaml")

from e2e.cluster import TINY, Cluster, wait_for
from e2e.traffic import ANSWERS, Traffic, same_as_now

SETTINGS = TINY | {
    "prefill": 0,
    "kv.blocks": 34,  # the three answers fill it
    "autoscale.enabled": True,
    "autoscale.min_prefill": 0,
    "autoscale.max_workers": 2,
    "autoscale.window_s": 0.5,
    "autoscale.shrink_after_s": 3,
    "autoscale.lead_s": 0,
    "targets.gap_s": 1e-4,
}


def test_a_pool_follows_the_load_until_a_manual_scale_pauses_it(checkpoint):
    with Cluster(checkpoint(), SETTINGS) as cluster:
        with Traffic(cluster, same_as_now(cluster, ANSWERS), ANSWERS) as traffic:
            wait_for(lambda: len(cluster.workers("decode")) == 2, "the pool growing", 120)
            paused = cluster.ctl("scale", "--prefill", 0, "--decode", 2)
            traffic.wait_for_more()
        assert "paused" in paused.stdout and "--auto" in paused.stdout
        assert cluster.status()["autoscaler"] == "paused"

        assert cluster.ctl("scale", "--auto").returncode == 0
        wait_for(lambda: len(cluster.status()["workers"]) == 1, "the pool shrinking")
        assert cluster.status()["autoscaler"] == "on"

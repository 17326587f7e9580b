import pytest

from baton.cluster.doctor import Verdict, examine_cluster
from baton.protocol.v1.admin_pb2 import ClusterStatus, WorkerStatus


@pytest.mark.parametrize(
    ("device", "node", "speed", "verdict", "words"),
    [
        ("cuda", "a", 200e9, Verdict.OK, "200.0 GB/s"),
        ("cuda", "a", 0.5e9, Verdict.WARN, "CUDA IPC"),
        ("cuda", "b", 1e9, Verdict.WARN, "RDMA"),
        ("cpu", "b", 1e9, Verdict.OK, "1.0 GB/s"),
        ("cpu", "b", None, Verdict.FAIL, "carried nothing"),
    ],
)
def test_a_link_is_judged_by_what_its_ends_should_manage(device, node, speed, verdict, words):
    links = {"p": speed} if speed else {}
    workers = [
        WorkerStatus(id="p", role="prefill", state="ready", device=device, node="a"),
        WorkerStatus(
            id="d", role="decode", state="ready", device=device, node=node, link_bytes_per_s=links
        ),
    ]
    *_, (found, text) = examine_cluster(ClusterStatus(workers=workers))
    assert found is verdict and words in text and "from p to d" in text


def test_a_worker_with_both_roles_has_no_link_to_itself():
    rows = [WorkerStatus(id="w", role=role, state="ready") for role in ("prefill", "decode")]
    verdicts = [verdict for verdict, _ in examine_cluster(ClusterStatus(workers=rows))]
    assert verdicts == [Verdict.OK, Verdict.OK]

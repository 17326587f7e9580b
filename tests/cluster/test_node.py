import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.cluster.node import NodeFolder
from baton.protocol.errors import UserError
from e2e.cluster import wait_for


def test_a_node_is_ready_only_while_a_live_worker_serves(tmp_path):
    node = NodeFolder(tmp_path)
    node.post("w0", "loading")
    with pytest.raises(UserError, match="loading"):
        node.check_ready()
    node.post("w0", "ready")
    node.check_ready()
    os.utime(tmp_path / "w0.phase", (0, 0))
    with pytest.raises(UserError, match="none"):
        node.check_ready()


def test_a_drain_waits_for_its_workers_and_its_cordon_ends_with_the_node(tmp_path):
    node = NodeFolder(tmp_path)
    node.post("w0", "draining")
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(node.drain, 100)
        assert 0 < wait_for(node.handover_left_s, "the cordon") <= 100 and not drain.done()
        node.post("w0", "drained")
    node.lift_cordon_from_before(time.time() - 60)
    assert node.handover_left_s()
    node.lift_cordon_from_before(time.time() + 60)
    assert node.handover_left_s() is None

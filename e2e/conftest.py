"""Fixtures for end-to-end tests. After each test, every running cluster must be at rest."""

from functools import cache

import pytest

from e2e import cluster as harness
from tests.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is the folder of that family's tiny model."""
    return cache(lambda family="llama": save_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_cluster(checkpoint):
    """One prefill and one decode worker with the hand-off forced, for tests that change neither."""
    with harness.Cluster(checkpoint(), harness.TINY) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def clusters_come_to_rest():
    """Also shows what the clusters logged during a test, should it fail."""
    seen = {cluster: len(cluster.log()) for cluster in harness.running}
    yield
    for cluster in harness.running:
        print(cluster.log()[seen.get(cluster, 0) :])
        cluster.assert_at_rest()

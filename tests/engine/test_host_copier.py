import torch

from baton.engine import host_copier
from baton.engine.host_copier import HostCopier
from baton.engine.plan import KvRegion


def test_blocks_of_every_rank_come_back_as_they_left(monkeypatch):
    monkeypatch.setattr(host_copier, "_PIECE_BYTES", 2 * 16)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pools = [torch.randint(255, (8, 16), dtype=torch.uint8, device=device) for _ in range(2)]
    before = [pool.cpu().clone() for pool in pools]
    shards = [(KvRegion(pool.data_ptr(), 8, 16, pool.device.index), pool) for pool in pools]
    copier = HostCopier(shards, 6, wake=lambda: None)
    copier.to_host([0, 1, 2, 3, 4, 7], [1, 2, 3, 4, 5, 0]).result()
    copier.to_device([3, 4, 5, 6, 7, 0], [1, 2, 3, 4, 5, 0]).result()
    for pool, original in zip(pools, before, strict=True):
        assert torch.equal(pool.cpu(), original[[7, 1, 2, 0, 1, 2, 3, 4]])

"""Messages with plain defaults, so that a test names only what matters to it."""

from baton.protocol.messages import BlockCounts, Greeting, Load, PeerCard, Role, WorkerState

PREFILL, DECODE, BOTH = (Role.PREFILL,), (Role.DECODE,), (Role.PREFILL, Role.DECODE)
BLOCK = 16


def greeting(name, fingerprint="model", **fields):
    card = PeerCard(worker_id=name, fingerprint=fingerprint, endpoint=b"")
    plain = {
        "block_size": BLOCK,
        "block_bytes": 1 << 16,
        "max_job_tokens": 40_960,
        "max_jobs": 4096,
    }
    return Greeting(card=card, **plain | fields)


def load(roles, **fields):
    plain = {
        "state": WorkerState.READY,
        "blocks": BlockCounts(total=10_000, free=10_000, cached=0, in_use=0, leased=0),
        "leases": 0,
        "prefill_jobs": 0,
        "prefill_backlog_tokens": 0,
        "decode_jobs": 0,
        "prefill_tokens_per_s": 20_000.0,
        "step_s": 0.0,
        "spare_tokens": 128,
        "link_bytes_per_s": {},
    }
    return Load(roles=roles, **plain | fields)

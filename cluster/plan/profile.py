"""A profile: what a running cluster has measured of one worker and of its links."""

from dataclasses import asdict
from pathlib import Path
from statistics import median

import msgspec
from msgspec import Struct

from baton.cluster.remote import Remote
from baton.engine.plan import Hardware
from baton.protocol.errors import UserError
from baton.protocol.messages import Role

VERSION = 1


class _Versioned(Struct, frozen=True, kw_only=True):
    version: int


class Profile(_Versioned, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str
    device: str
    link_bytes_per_s: float | None  # a lone worker has no link to measure
    hardware: Hardware

    def __post_init__(self) -> None:
        it, costs = self.hardware, self.hardware.costs
        sizes = [size for size, _ in costs.by_tokens]
        if not sizes or sizes != sorted(set(sizes)):
            raise ValueError("by_tokens must list [tokens, seconds] pairs, fewest tokens first")
        positive = ("blocks", "block_size", "block_bytes", "rows", "step_tokens", "context_len")
        values = {name: getattr(it, name) for name in (*positive, "host_bytes_per_s")}
        values["by_tokens"] = min(min(pair) for pair in costs.by_tokens)
        values["link_bytes_per_s"] = self.link_bytes_per_s
        for name, value in values.items():
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        for name, value in {**asdict(costs), "host_blocks": it.host_blocks}.items():
            if name != "by_tokens" and value < 0:
                raise ValueError(f"{name} must be at least 0, not {value}")


def read_profile(path: Path) -> Profile:
    try:
        text = path.read_text("utf-8-sig", "replace")
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise msgspec.ValidationError(f"its version is {version}, and this reads {VERSION}")
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise UserError(f"cannot read the profile {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: {error}. `clusterctl profile` prints a profile.") from None


def fetch_profile(remote: Remote) -> Profile:
    """The first decode worker's, with the median of all links."""
    status, measured = remote.status(), remote.hardware()
    rows = [row for row in status.workers if row.role == Role.DECODE and row.id in measured]
    if not rows:
        raise UserError("No decode worker is ready to give its profile.")
    links = [rate for row in status.workers for rate in row.link_bytes_per_s.values() if rate]
    return Profile(
        version=VERSION,
        model=status.model,
        device=rows[0].device,
        link_bytes_per_s=median(links) if links else None,
        hardware=msgspec.json.decode(measured[rows[0].id], type=Hardware),
    )

"""`clusterctl doctor`: what would stop a cluster from starting here, or slows a running one."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

import psutil

from baton.cluster.checks import check_platform
from baton.cluster.layout import Layout
from baton.cluster.remote import Remote, Unreachable
from baton.cluster.state import Desired
from baton.protocol.errors import UserError
from baton.protocol.settings import Settings
from baton.protocol.v1.admin_pb2 import ClusterStatus, WorkerStatus


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


Finding = tuple[Verdict, str]

# (on GPUs, on one node) -> the least that a sound link gives, in bytes a second; what to look at.
_LINKS = {
    (True, True): (
        10e9,
        "KV is not taking CUDA IPC. Both workers need one PID and IPC namespace (one pod), "
        "no expandable_segments in PYTORCH_CUDA_ALLOC_CONF, and cuda_ipc allowed by UCX_TLS",
    ),
    (True, False): (
        5e9,
        "KV is probably crossing TCP. Give the nodes RDMA devices and locked memory, and check "
        "UCX_NET_DEVICES and UCX_TLS; or keep both roles on each node",
    ),
    (False, True): (0.2e9, "the node is short of CPU, or UCX_TLS rules out shared memory"),
    (False, False): (0.1e9, "the network is slow, or UCX_NET_DEVICES names the wrong interface"),
}


def examine(settings: Settings, remote: Remote, *, expected: bool) -> bool:
    """Print the findings. This host is examined if no cluster answers, or if a model was named."""
    findings: list[Finding] = []
    try:
        findings += examine_cluster(remote.status())
    except Unreachable as error:
        if expected:
            raise
        print(f"{error} Checking this host only.")
    if not findings or "model" in settings.model_fields_set:
        try:
            for finding in _examine_host(settings):
                findings.append(finding)
        except UserError as error:
            findings.append((Verdict.FAIL, str(error)))
    for verdict, text in findings:
        print(f"{verdict:4}  {text}")
    return all(verdict is not Verdict.FAIL for verdict, _ in findings)


def examine_cluster(status: ClusterStatus) -> Iterator[Finding]:
    if status.problem:
        yield Verdict.FAIL, status.problem
    else:
        yield Verdict.OK, f"A controller is acting, and {status.model} is the model."
    for row in {row.id: row for row in status.workers}.values():
        if row.state != "ready":
            verdict = Verdict.FAIL if row.state in ("unreachable", "stalled") else Verdict.WARN
            yield verdict, f"{row.id} is {row.state}. {row.note}".strip()
        elif row.outdated:
            yield Verdict.WARN, f"{row.id} is outdated: replace its node, or `clusterctl restart`."
        else:
            yield (
                Verdict.OK,
                f"{row.id} serves on {row.device}, in {row.kv_blocks.total} KV blocks.",
            )
    ready = [row for row in status.workers if row.state == "ready"]
    if not ready:
        yield Verdict.FAIL, "No worker is ready, so requests wait. `clusterctl scale` adds some."
    for source in (row for row in ready if row.role == "prefill"):
        for reader in (row for row in ready if row.role == "decode" and row.id != source.id):
            yield _examine_link(source, reader)


def _examine_link(source: WorkerStatus, reader: WorkerStatus) -> Finding:
    link = f"The link from {source.id} to {reader.id}"
    speed = reader.link_bytes_per_s.get(source.id)
    if not speed:
        return Verdict.FAIL, f"{link} has carried nothing: check that UCX can connect the two."
    least, cause = _LINKS[reader.device != "cpu", source.node == reader.node]
    if speed < least:
        return Verdict.WARN, f"{link} is slow, at {speed / 1e9:.2f} GB/s: {cause}."
    return Verdict.OK, f"{link} carries {speed / 1e9:.1f} GB/s."


def _examine_host(settings: Settings) -> Iterator[Finding]:
    check_platform()
    yield Verdict.OK, "NIXL is installed, and supports this system."
    import torch

    from baton.engine.models.families import read_architecture
    from baton.engine.models.resolve import resolve_model

    gpus = torch.cuda.device_count()
    layout = Layout.choose(settings, gpus)
    workers = list(
        layout.wanted(Desired(prefill=settings.prefill, decode=settings.decode)).elements()
    )
    if layout.device == "cuda":
        if (claimed := sum(layout.claim(roles)["GPU"] for roles in workers)) > gpus:
            raise UserError(f"The workers need {claimed:g} GPU, and this host has {gpus}.")
        smallest = min(layout.claim(roles)["GPU"] for roles in workers)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        yield Verdict.OK, f"{gpus} x {torch.cuda.get_device_name()}, {_gb(free_bytes)} free."
        room_bytes = min(free_bytes, total_bytes * settings.kv.gpu_memory_share) * smallest
    else:
        free_bytes = psutil.virtual_memory().available
        if not gpus and Path("/dev/nvidiactl").exists():
            yield Verdict.WARN, "There is an NVIDIA driver, but this build of torch finds no GPU."
        yield Verdict.OK, f"Workers compute on the CPU, with {_gb(free_bytes)} of memory free."
        room_bytes = free_bytes / len(workers)

    spec = resolve_model(settings.model, random_weights=settings.random_weights)
    model = read_architecture(spec.folder(weights=False))
    dtype: str = settings.engine.dtype
    if dtype == "auto":
        dtype = "float32" if layout.device == "cpu" else model.dtype
    item_bytes = getattr(torch, dtype).itemsize
    weight_type = "fp8" if settings.engine.quantization == "fp8" else dtype
    weight_bytes = model.parameters() * (1 if weight_type == "fp8" else item_bytes)
    if settings.kv.dtype == "fp8":
        item_bytes = 1
    kv_bytes = room_bytes - weight_bytes
    if layout.device == "cpu":
        kv_bytes = min(kv_bytes, settings.kv.cpu_bytes)
    tokens = int(kv_bytes / (2 * len(model.layers) * model.kv_heads * model.head_dim * item_bytes))
    fit = f"{spec.name} takes {_gb(weight_bytes)} in {weight_type}, of a worker's {_gb(room_bytes)}"
    if tokens <= 0:
        yield Verdict.FAIL, f"{fit}. Use fewer workers, a narrower engine.dtype or more memory."
    elif tokens < (settings.engine.context_len or spec.context_len):
        yield Verdict.WARN, f"{fit}. KV for about {tokens:,} tokens fits, less than one context."
    else:
        yield Verdict.OK, f"{fit}. KV for about {tokens:,} tokens fits."


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB"

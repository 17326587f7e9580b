"""Settings that the controller reads."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, SecretStr, model_validator

from baton.protocol.settings.section import Section

MAX_POOL_SIZE = 1024

_PoolSize = Annotated[int, Field(ge=0, le=MAX_POOL_SIZE)]


class PlacementSettings(Section):
    share_gpu: bool = True
    """On the embedded Ray's single GPU, run both roles in one worker, on one copy of the model."""
    gpu_share: Annotated[float, Field(ge=0.01, le=1)] | None = None
    """The part of a GPU that each worker takes. By default all of it, or with `share_gpu=false` an
    equal part of the embedded Ray's single GPU."""
    prefill_ranks: Annotated[int, Field(ge=1, le=64)] = 1
    """The GPUs (or CPU processes) of one node that a prefill worker splits the model over."""
    decode_ranks: Annotated[int, Field(ge=1, le=64)] = 1
    """The same for a decode worker."""
    prefill_resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Custom Ray resources that a prefill worker claims, which tie the pool to certain nodes."""
    decode_resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The same for a decode worker. Roles change in place only with equal ranks and resources."""


class HealthSettings(Section):
    frozen_s: PositiveFloat = 15
    """A serving worker that leaves the controller unanswered for this long is killed and replaced.
    Routers move its requests sooner."""
    frozen_loading_s: PositiveFloat = 300
    """The same for a worker that is loading the model."""
    max_backoff_s: Annotated[float, Field(ge=0)] = 30
    """The longest pause before replacing workers that keep dying."""
    drain_s: PositiveFloat = 30
    """How long a stopping router may finish requests, and a leaving worker may settle leases."""
    controller_lease_s: Annotated[float, Field(ge=1)] = 5
    """A standby controller takes over when the acting one has been silent for this long."""


class AutoscaleSettings(Section):
    enabled: bool = False
    """Size the pools to hold `targets`."""
    min_prefill: _PoolSize = 1
    """The fewest prefill workers."""
    min_decode: Annotated[int, Field(ge=1, le=MAX_POOL_SIZE)] = 1
    """The fewest decode workers."""
    max_workers: Annotated[int, Field(ge=1, le=MAX_POOL_SIZE)] = 8
    """The most workers in both pools together. At this budget, workers change role."""
    window_s: PositiveFloat = 10
    """Load is averaged over this long, and the pools change at most this often."""
    lead_s: Annotated[float, Field(ge=0)] = 40
    """A rising load is provided for this far ahead. Allow for a new worker to start and load."""
    shrink_after_s: PositiveFloat = 30
    """A pool shrinks only to the most that it has needed in this long."""

    @model_validator(mode="after")
    def _bounds_leave_room(self) -> Self:
        if self.min_prefill + self.min_decode > self.max_workers:
            raise ValueError("max_workers must be at least min_prefill + min_decode")
        return self


class NodeSettings(Section):
    folder: str | None = None
    """A folder private to each Ray node, such as a pod's `emptyDir`. Workers leave their state
    there for `clusterctl node ready` and `clusterctl node drain`."""
    log_path: str | None = None
    """Where workers on an external Ray write their logs, such as `/proc/1/fd/1` in a container.
    By default Ray forwards them to the controller."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Each worker serves Prometheus metrics on its node's first free port from this one up."""
    revision: str = ""
    """Names the wanted version of the nodes. A worker whose node has another value in
    `BATON_NODE__REVISION` shows as outdated."""


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages that are written."""
    format: Literal["auto", "text", "json"] = "auto"
    """`auto` is text on a terminal and JSON lines elsewhere."""


class ClusterSettings(Section):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub name or a folder."""
    random_weights: bool = False
    """Use the model's shape with made-up weights, to measure speed."""
    prefill: _PoolSize = 1
    """The prefill workers to start with. With none, decode workers read prompts themselves."""
    decode: Annotated[int, Field(ge=1, le=MAX_POOL_SIZE)] = 1
    """The decode workers to start with."""
    ray_address: str | None = None
    """The `host:port` of a Ray cluster that this host is a node of. By default Ray is embedded."""
    redis_url: SecretStr | None = None
    """The `redis://` or `rediss://` URL of the store. By default it is embedded."""
    redis_password: SecretStr | None = None
    """For a `redis_url` that holds none. Any characters will do, and `ps` does not show it when it
    comes from the environment."""
    cluster_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")] = "baton"
    """Keeps clusters apart that share a Ray or a Redis."""
    placement: PlacementSettings = PlacementSettings()
    health: HealthSettings = HealthSettings()
    autoscale: AutoscaleSettings = AutoscaleSettings()
    node: NodeSettings = NodeSettings()
    logs: LogSettings = LogSettings()

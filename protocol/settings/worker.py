"""Settings that workers read."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from baton.protocol.settings.section import Section


class EngineSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where workers compute. `auto` is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on the CPU and the checkpoint's type on a GPU."""
    quantization: Literal["auto", "fp8"] = "auto"
    """`fp8` quantizes the weights as they load. `auto` keeps them as the checkpoint has them."""
    expert_parallel: bool = False
    """With several ranks, give each some whole experts instead of a slice of every expert."""
    context_len: PositiveInt | None = None
    """Most tokens of prompt and output in one request. By default, the model's own limit."""
    cpu_threads: PositiveInt | None = None
    """Threads that a CPU worker computes on. By default, one for each core."""
    overlap: bool | None = None
    """Launch a step before the last one's tokens are read. By default, on a GPU."""
    stall_s: PositiveFloat = 60
    """A worker whose step takes this long is unhealthy, and is replaced."""


class KvSettings(Section):
    block_size: Annotated[int, Field(ge=1, le=256)] | None = None
    """Tokens in a KV block, a power of two. By default 64 on a GPU and 16 on the CPU."""
    dtype: Literal["auto", "fp8"] = "auto"
    """`fp8` about halves the size of KV, at some cost in accuracy. `auto` is `engine.dtype`."""
    blocks: Annotated[int, Field(ge=2)] | None = None
    """Blocks in each worker's pool. By default, what fits in the worker's memory."""
    gpu_memory_share: Annotated[float, Field(gt=0, le=1)] = 0.92
    """The part of a GPU's memory that its workers fill, between them."""
    cpu_bytes: PositiveInt = 1 << 30
    """The size of a CPU worker's pool."""
    host_bytes: NonNegativeInt = 0
    """Host memory that each worker pins as a second cache, for blocks that it would evict."""

    @field_validator("block_size")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size is not None and size & (size - 1):
            raise ValueError("must be a power of two, such as 16 or 64")
        return size


class SchedulerSettings(Section):
    step_tokens: PositiveInt | None = None
    """Most prompt tokens in a step, so the largest chunk. By default 8,192 (GPU) or 512 (CPU)."""
    max_sequences: PositiveInt | None = None
    """Most requests that one worker computes at once. By default 512 (GPU) or 64 (CPU)."""
    max_queued: PositiveInt = 1024
    """Most requests that wait on one worker, beyond those that it computes."""


class TargetSettings(Section):
    first_token_s: PositiveFloat = 2.0
    """The time to first token that scheduling, autoscaling and the goodput metric aim at."""
    gap_s: PositiveFloat = 0.015
    """The same for the time between the tokens of a stream."""


class LeaseSettings(Section):
    ttl_s: PositiveFloat = 5.0
    """Lent blocks are reaped this long after the reader's last heartbeat."""
    wait_s: PositiveFloat = 120.0
    """A reader gives up a lease that has made no progress for this long."""


class TransferSettings(Section):
    backend: str = "UCX"
    """The NIXL backend."""
    slice_bytes: PositiveInt | None = None
    """Most bytes in one read. By default 256 MiB, or what the link carries in 50 ms if more."""


class SpeculationSettings(Section):
    method: Literal["off", "ngram", "draft"] = "off"
    """Guess tokens ahead by lookup in the request's own text, or with a smaller model."""
    draft_model: str | None = None
    """The hub name or folder of the smaller model. It must have the same tokenizer."""
    tokens: Annotated[int, Field(ge=1, le=15)] = 4
    """Most tokens guessed in a step."""

    @field_validator("method", mode="before")
    @classmethod
    def _yaml_off(cls, method: object) -> object:
        return "off" if method is False else method  # YAML reads a bare `off` as false

    @model_validator(mode="after")
    def _draft_needs_a_model(self) -> Self:
        if self.method == "draft" and not self.draft_model:
            raise ValueError("speculation.method=draft needs speculation.draft_model")
        return self


class WorkerSettings(Section):
    engine: EngineSettings = EngineSettings()
    kv: KvSettings = KvSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    targets: TargetSettings = TargetSettings()
    lease: LeaseSettings = LeaseSettings()
    transfer: TransferSettings = TransferSettings()
    speculation: SpeculationSettings = SpeculationSettings()

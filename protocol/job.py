"""A worker's whole view of a request.

A first start, a preemption, a failover and a drain are one operation: submit a job that holds the
prompt and the output so far. Nothing else about a request ever moves between processes.
"""

from enum import StrEnum

from msgspec import Struct

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 64


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose tokens. The router has checked every field and applied the model's defaults."""

    max_tokens: int  # counts the output that the job already holds, as does min_tokens
    min_tokens: int = 0  # until then no stop token is sampled
    stop_token_ids: tuple[int, ...] = ()  # with the model's own, unless the client ignores them
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # below 2**63, and different for each choice of a request
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    repetition_penalty: float = 1.0  # over the prompt and the output
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias)
    logprobs: int | None = None  # report each token's logprob and this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt
    grammar: str | None = None  # in llguidance's serialized form


class Job(Struct, frozen=True, kw_only=True):
    """One attempt at one choice of a request."""

    id: int  # random, below 2**63, never reused: it names the attempt and the attempt's lease
    request_id: str  # for logs
    tokens: list[int]  # the prompt, then the output so far
    prompt_len: int
    params: SamplingParams
    cache_scope: bytes = b""  # cached prefixes are shared only within one scope
    priority: int = 0  # higher goes first


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """Log-probabilities under the model itself, before penalties, masks and temperature."""

    logprob: float
    top_ids: list[int]  # most likely first
    top_logprobs: list[float]


class FinishReason(StrEnum):
    STOP = "stop"  # the last token is a stop token
    LENGTH = "length"

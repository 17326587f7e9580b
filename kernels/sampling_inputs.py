"""What the sampler reads from device memory: each row's rules, and a step's draws."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from baton.protocol.job import MAX_TOP_LOGPROBS, SamplingParams

# Scores stay finite, so that a masked token (-inf) loses to a stop token that min_tokens forbids,
# which loses to everything else, NaN included.
LIMIT = 1e30
FORBIDDEN = -2 * LIMIT
_COLDEST, _HOTTEST = 1e-5, 1e6  # temperatures; dividing by them keeps scores finite

MAX_LISTED = 2046  # biased tokens and stop tokens, together
# A draw's report, in int32 words: its token's logprob, the top logprobs, then their token ids.
REPORT_WORDS = 1 + 2 * MAX_TOP_LOGPROBS


class Rule(IntEnum):
    """Where things are among a row's int32 words. From COLDNESS on, a word holds a float32."""

    SEED_LOW = 0
    SEED_HIGH = 1
    PROMPT_LEN = 2
    MIN_LEN = 3  # no stop token comes before this position
    TOP_K = 4
    BIAS_COUNT = 5
    STOP_COUNT = 6
    COLDNESS = 7  # 1 / temperature; 0 for greedy
    TOP_P = 8
    LOG_MIN_P = 9
    PRESENCE = 10
    FREQUENCY = 11
    REPETITION = 12
    LISTED = 13  # (int32 token, float32 bias) pairs: the biased tokens, then the stop tokens


RULE_WORDS = Rule.LISTED + 2 * MAX_LISTED


class Action(IntEnum):
    SKIP = 0  # padding
    SAMPLE = 1
    STORE = 2  # sample, and store the token in its row
    READ = 3  # take the token that the row already has there


@dataclass(frozen=True, slots=True)
class Draws:
    """One token to choose for each row of logits. All are int32."""

    actions: Tensor  # [draws]
    rows: Tensor  # [draws]
    positions: Tensor  # [draws]: of the token to choose; the row's earlier tokens are its history
    mask_slots: Tensor  # [draws]: an index into `masks`, or -1
    masks: Tensor  # [slots, ceil(vocab / 32)]: a bit for each allowed token
    rules: Tensor  # [rows, RULE_WORDS]
    token_table: Tensor  # [rows, positions]


def encode_rules(params: SamplingParams, prompt_len: int, vocab_size: int) -> list[int]:
    """The first words of a row's rules. The rest are not read."""
    biases = dict(params.logit_bias)
    stops = dict.fromkeys(params.stop_token_ids if params.min_tokens else (), 0.0)
    listed = [*biases.items(), *stops.items()]
    if len(listed) > MAX_LISTED or not all(0 <= token < vocab_size for token, _ in listed):
        raise ValueError("biased and stop tokens are too many, or outside the vocabulary")
    greedy = params.temperature < _COLDEST or params.top_k == 1
    packed = struct.pack(
        "<q5i6f" + "if" * len(listed),
        params.seed,
        prompt_len,
        min(prompt_len + params.min_tokens, 2**31 - 1),
        params.top_k if 0 < params.top_k < vocab_size else 0,
        len(biases),
        len(stops),
        0.0 if greedy else 1 / min(params.temperature, _HOTTEST),
        params.top_p,
        math.log(params.min_p) if params.min_p > 0 else -math.inf,
        params.presence_penalty,
        params.frequency_penalty,
        min(max(params.repetition_penalty, 1 / LIMIT), LIMIT),
        *(word for pair in listed for word in pair),
    )
    return memoryview(packed).cast("i").tolist()

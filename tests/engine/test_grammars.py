from random import Random

import numpy as np
import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from baton.engine.grammars import _mask_draft
from tests.checkpoints import STOP_TOKEN, VOCAB_SIZE, tiny_tokenizer


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    "lark",
    [
        'start: /[a-z ]{3,9}/ "."',
        'start: %json {"type": "array", "items": {"type": "integer"}, "maxItems": 3}',
        "start: (h /[01]/ /[xy]/){3}\nh[stop=/[0-9]/]: /[a-c]*/",
    ],
)
def test_every_sample_that_a_draft_can_reach_has_its_own_mask(lark):
    vocabulary, random = from_tokenizer(tiny_tokenizer(), VOCAB_SIZE), Random(0)
    for _ in range(20):
        start = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark))
        walker, draft = start.deep_copy(), []
        masks = [walker.compute_bitmask()]
        while len(draft) < 12 and (token := random.choice(allowed(masks[-1]))) != STOP_TOKEN:
            draft.append(token)
            walker.consume_token(token)
            masks.append(walker.compute_bitmask())
        forbidden = min(set(range(VOCAB_SIZE)) - set(allowed(masks[-1])))
        table = np.zeros((len(masks) + 2, len(masks[0]) // 4), np.int32)
        table[0] = np.frombuffer(masks[0], np.int32)
        assert _mask_draft(start, [*draft, forbidden, *draft[:1]], table, 1) == len(draft)
        assert [row.tobytes() for row in table[: len(masks)]] == masks

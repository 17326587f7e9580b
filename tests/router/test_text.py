from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from baton.router.text import Detokenizer, StopScanner
from baton.router.tokenizer import Tokenizer
from tests.checkpoints import VOCAB_SIZE

load = cache(Tokenizer)


def stream(tokenizer, tokens, new_text=True):
    detokenizer = Detokenizer(tokenizer, tokenizer.special, new_text=new_text)
    return [*map(detokenizer.step, tokens), detokenizer.flush()]


def saved(folder, words, decoder):
    backend = Backend(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    if decoder:
        backend.decoder = decoder
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(folder)


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30))
def test_any_tokens_stream_to_what_the_tokenizer_decodes(folder, tokens):
    tokenizer = load(folder)
    expected = tokenizer.pretrained.decode(tokens, skip_special_tokens=True)
    assert "".join(stream(tokenizer, tokens)) == expected


@given(st.text(max_size=20))
@example("a\ufffd🙂")
def test_no_character_is_split(folder, text):
    tokenizer = load(folder)
    tokens = tokenizer.encode(text, add_special_tokens=False, limit=999)
    assert "".join(stream(tokenizer, tokens)) == text


def test_sentencepiece_spaces_and_byte_tokens(tmp_path):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = saved(tmp_path, ["▁a", "b", "▁", "<0xC3>", "<0xA9>", "<0x0A>"], decoder)
    assert stream(tokenizer, [0, 1, 2, 3, 4, 5, 0]) == ["a", "b", " ", "", "é", "\n", " a", ""]
    assert stream(tokenizer, [0], new_text=False) == [" a", ""]
    assert tokenizer.label(3) == r"bytes:\xc3"


def test_a_tokenizer_with_no_decoder_gives_text_for_each_token(tmp_path):
    tokenizer = saved(tmp_path, ["t0", "t1"], None)
    assert stream(tokenizer, [1, 0, 1], new_text=False) == [" t1", " t0", " t1", ""]


@pytest.mark.parametrize("include", [False, True])
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_text_ends_at_the_first_complete_stop_and_none_of_it_leaks(include, pieces, stops):
    scanner, sent, text = StopScanner(stops, include=include), "", "".join(pieces)
    for piece in pieces:
        sent += scanner.feed(piece)
        if scanner.stopped:
            break
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            assert scanner.stopped and sent == text[: end if include else end - max(lengths)]
            return
    held = scanner.flush()
    assert sent + held == text and any(stop.startswith(held) for stop in stops)

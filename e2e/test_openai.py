"""The official `openai` client against real workers, with the hand-off forced."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.checkpoints import STOP_TOKEN, Reference, random_prompt, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's text completions
HELLO = [{"role": "user", "content": "What is the capital of France?"}]
UNSTOPPED = {"ignore_eos": True}


@pytest.fixture(scope="module")
def client(tiny_cluster):
    with openai.OpenAI(base_url=f"{tiny_cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(client):
    return client.models.list().data[0].id


def test_chat_equals_transformers_streamed_or_not(client, model, checkpoint):
    prompt = tiny_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = Reference(checkpoint()).greedy(prompt, 40, stop_token_ids=(STOP_TOKEN,))
    fields = {"model": model, "messages": HELLO, "temperature": 0, "max_completion_tokens": 40}
    reply = client.chat.completions.create(**fields)
    *chunks, last = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **fields
    )
    expected = tiny_tokenizer().decode(tokens, skip_special_tokens=True)
    assert reply.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    for usage in (reply.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(tokens))


def test_echo_scores_a_prompt_as_transformers_does_even_when_it_is_cached(
    client, model, checkpoint
):
    prompt = random_prompt(70, seed=41)
    table = Reference(checkpoint()).logprobs(prompt)
    expected = [table[i, token].item() for i, token in enumerate(prompt[1:])]
    for _ in range(2):
        reply = client.completions.create(
            model=model, prompt=prompt, echo=True, logprobs=1, max_tokens=0, n=2
        )
        for choice in reply.choices:
            assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_seeded_choices_differ_and_repeat(client, model):
    fields = {"model": model, "prompt": ["Hello", "The quick"], "n": 3, "extra_body": UNSTOPPED}
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda seed: client.completions.create(seed=seed, **fields), [1, 1, 2])
    first, again, other = ([choice.text for choice in reply.choices] for reply in replies)
    assert first == again
    assert len({*first, *other}) == 12


def test_a_stop_string_cuts_the_text_and_the_usage(client, model):
    fields = {"model": model, "prompt": "Hello", "temperature": 0, "max_tokens": 60}
    fields["extra_body"] = UNSTOPPED
    pieces = [c.choices[0].text for c in client.completions.create(stream=True, **fields)]
    text = "".join(pieces)
    stop = text[len(text) // 2 :][:5]
    reply = client.completions.create(stop=stop, **fields)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text.split(stop)[0], "stop")
    fields["max_tokens"] = reply.usage.completion_tokens
    assert stop in client.completions.create(**fields).choices[0].text
    fields["max_tokens"] -= 1
    assert stop not in client.completions.create(**fields).choices[0].text


def test_cached_tokens_count_hits_within_one_salt_and_never_a_transfer(client, model):
    def ask(salt):
        extra = UNSTOPPED | {"cache_salt": salt, "return_timing": True}
        return client.completions.create(
            model=model, prompt=random_prompt(100, seed=42), max_tokens=3, extra_body=extra
        )

    replies = [ask("a"), ask("a"), ask("b")]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 96, 0]
    timing = replies[0].choices[0].timing
    assert timing["prefill_worker"] != timing["decode_worker"] and timing["transfer_bytes"] > 0


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("word " * 5000, "over the limit of 4096"), ([5, 600], "token id 600; ids run from 0 to 522")],
    ids=["too long", "bad id"],
)
def test_a_bad_prompt_gets_one_clear_message(tiny_cluster, client, model, prompt, words):
    seen = len(tiny_cluster.log())
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(model=model, prompt=prompt)
    assert "Traceback" not in tiny_cluster.log()[seen:]


def test_a_stream_that_is_dropped_gives_its_blocks_back(tiny_cluster, client, model):
    before = tiny_cluster.metric("baton_worker_generated_tokens_total")
    with client.completions.create(
        model=model, prompt="Hello", max_tokens=4000, stream=True, extra_body=UNSTOPPED
    ) as chunks:
        next(chunks)
    tiny_cluster.assert_at_rest()
    assert tiny_cluster.metric("baton_worker_generated_tokens_total") - before < 4000

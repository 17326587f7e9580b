"""From what a client asked for to what workers need: token ids and checked sampling parameters."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from baton.protocol.job import MAX_STOP_TOKEN_IDS, SamplingParams
from baton.protocol.model import ModelSpec
from baton.protocol.settings.router import LimitSettings
from baton.router.api import Chat, Completion
from baton.router.chat import ChatTemplate
from baton.router.errors import Fault, RequestError
from baton.router.grammar import allows_several_calls, build_grammar, callable_functions
from baton.router.message_parser import MessageParser, Thinking
from baton.router.tokenizer import Tokenizer

_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that no choice of one small seed is a choice of another
_MAX_CALLS = 128


@dataclass(frozen=True, slots=True)
class Prepared:
    body: Chat | Completion
    prompts: list[list[int]]
    params: list[list[SamplingParams]]  # by prompt, then by choice
    echoes: list[str]  # by prompt: the text that goes before the reply
    hidden: frozenset[int]  # tokens that add no text
    new_parser: Callable[[], MessageParser] | None


class Preparer:
    """Safe to use from several threads."""

    def __init__(self, spec: ModelSpec, limits: LimitSettings, tokenizer: Tokenizer) -> None:
        self._spec, self._limits, self._tokenizer = spec, limits, tokenizer
        self._template = ChatTemplate(tokenizer)
        self._defaults = {k: spec.sampling_defaults.get(k, v) for k, v in _NEUTRAL.items()}

    def tokenize(self, body: Chat | Completion, limit: int) -> tuple[list[list[int]], Thinking]:
        if isinstance(body, Chat):
            tokens, thinking = self._template.encode(body, limit)
            prompts = [tokens]
        else:
            encode = partial(self._tokenizer.encode, add_special_tokens=body.add_special_tokens)
            prompts = [encode(p, limit=limit) if isinstance(p, str) else p for p in body.prompts]
            thinking = Thinking.NO
        for prompt in prompts:
            if len(prompt) > limit:
                message = f"the prompt has {len(prompt)} tokens, over the limit of {limit}"
                raise RequestError(message, Fault.TOO_LONG, param="prompt")
            self.check_tokens(prompt, "prompt")
        return prompts, thinking

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._spec.vocab_size:
                highest = self._spec.vocab_size - 1
                message = f"{param} holds the token id {token}; ids run from 0 to {highest}"
                raise RequestError(message, param=param)

    def prepare(self, body: Chat | Completion, limit: int) -> Prepared:
        """`limit` is the most tokens of prompt and output that a worker takes."""
        prompts, thinking = self.tokenize(body, limit)
        form, added = self._template.tool_format, self._tokenizer.added
        grammar = build_grammar(body, thinking, form, added)
        if grammar and (size := len(grammar.encode())) > (most := self._limits.grammar_bytes):
            raise RequestError(f"the schema or grammar has {size} bytes, over the limit of {most}")
        shared = self._sampling(body, grammar)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        params = []
        for prompt in prompts:
            max_tokens = _max_tokens(body, len(prompt), limit)
            seeds = ((seed + i * _SEED_STRIDE) % (1 << 63) for i in range(body.n))
            params.append([replace(shared, max_tokens=max_tokens, seed=s) for s in seeds])
            if body.seed is None:
                seed = secrets.randbits(63)

        hidden = self._tokenizer.special if body.skip_special_tokens else frozenset()
        echoes, new_parser = [""] * len(prompts), None
        if isinstance(body, Completion) and body.echo:
            echoes = [p if isinstance(p, str) else self._tokenizer.decode(p) for p in body.prompts]
        names = {function.name for function in callable_functions(body)}
        if isinstance(body, Chat) and (names or thinking is not Thinking.NO):
            form = form if names else None
            max_calls = _MAX_CALLS if allows_several_calls(body) else 1
            new_parser = partial(MessageParser, thinking, form, names, max_calls)
            parsed = ("<think>", "</think>", "</tool_call>", *(form.markers if form else ()))
            hidden -= {added[text] for text in parsed if text in added}
        return Prepared(body, prompts, params, echoes, hidden, new_parser)

    def _sampling(self, body: Chat | Completion, grammar: str | None) -> SamplingParams:
        self.check_tokens(body.stop_token_ids, "stop_token_ids")
        self.check_tokens(body.logit_bias, "logit_bias")
        if grammar and not self._spec.stop_token_ids:
            raise RequestError(
                "this model has no stop token, which a constrained reply must end on"
            )
        stops = set(body.stop_token_ids)
        if grammar or not body.ignore_eos:  # a finished grammar allows nothing else
            stops.update(self._spec.stop_token_ids)
        if len(stops) > MAX_STOP_TOKEN_IDS:
            message = f"with the model's own there are over {MAX_STOP_TOKEN_IDS} stop token ids"
            raise RequestError(message, param="stop_token_ids")
        prompt_logprobs = body.prompt_logprobs
        if isinstance(body, Chat):
            if body.top_logprobs and not body.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
            logprobs = body.top_logprobs if body.logprobs else None
        else:
            if body.best_of not in (None, body.n):
                raise RequestError("best_of is supported only when it equals n", param="best_of")
            logprobs = body.logprobs
            if body.echo and prompt_logprobs is None:
                prompt_logprobs = logprobs
        knobs = self._defaults | {k: v for k in _NEUTRAL if (v := getattr(body, k)) is not None}
        if knobs["top_p"] == 0 or knobs["temperature"] < 1e-5:
            knobs |= {"top_p": 1.0, "temperature": 0.0}
        if not 0 < knobs["top_k"] < self._spec.vocab_size:
            knobs["top_k"] = 0
        return SamplingParams(
            max_tokens=1,
            min_tokens=body.min_tokens,
            stop_token_ids=tuple(sorted(stops)),
            logit_bias=tuple(body.logit_bias.items()),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=grammar,
            **knobs,
        )


def _max_tokens(body: Chat | Completion, prompt_len: int, limit: int) -> int:
    if not prompt_len:
        raise RequestError("the prompt is empty", param="prompt")
    wanted = body.max_tokens
    if isinstance(body, Chat) and body.max_completion_tokens is not None:
        wanted = body.max_completion_tokens
    if wanted == 0 and not (isinstance(body, Completion) and body.echo):
        raise RequestError("max_tokens is 0; without echo it must be 1 or more", param="max_tokens")
    # Scoring a prompt samples one token, which is dropped.
    tokens = max(1, limit - prompt_len if wanted is None else wanted)
    if prompt_len + tokens > limit:
        room = f" or set max_tokens to at most {limit - prompt_len}" * (prompt_len < limit)
        message = (
            f"the prompt's {prompt_len} tokens and {tokens} of output are over the limit of "
            f"{limit} tokens; shorten the prompt{room}"
        )
        raise RequestError(message, Fault.TOO_LONG, param="prompt")
    if body.min_tokens > tokens:
        message = f"min_tokens is {body.min_tokens}, but at most {tokens} can be written"
        raise RequestError(message, param="min_tokens")
    return tokens

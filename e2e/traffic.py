"""Requests in a loop, each checked against what an undisturbed cluster answered."""

import secrets
import threading
from dataclasses import dataclass, field

from e2e.cluster import wait_for
from tests.checkpoints import random_prompt


@dataclass(frozen=True)
class Case:
    prompt_len: int
    max_tokens: int
    seed: int
    temperature: float = 0

    @property
    def prompt(self):
        return random_prompt(self.prompt_len, self.seed)


@dataclass
class Reply:
    case: Case
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    timing: object = None  # once it is complete

    def receive(self, client, keep=None):
        """A fresh salt has the whole prompt computed and moved. `keep` tokens in, it cancels."""
        pieces = client.generate(
            self.case.prompt,
            max_tokens=self.case.max_tokens,
            temperature=self.case.temperature,
            seed=self.case.seed,
            ignore_eos=True,
            logprobs=0,
            cache_salt=secrets.token_hex(8),
            timeout=120,
        )
        for piece in pieces:
            self.tokens += piece.token_ids
            self.logprobs += [entry.logprob for entry in piece.logprobs]
            if piece.finish_reason:
                self.timing = piece.timing
            if keep is not None and len(self.tokens) >= keep:
                pieces.close()
        return self


# Long prompts keep a prefill worker's queue full, and long answers keep a decode worker streaming.
PROMPTS = [Case(500 + 7 * seed, 4, seed, temperature=seed % 2) for seed in range(4)]
ANSWERS = [Case(20 + seed, 250, seed, temperature=seed % 2) for seed in range(4, 7)]
CASES = PROMPTS + ANSWERS


def same_as_now(cluster, cases=CASES):
    """A check that a reply has the tokens that the cluster gives now."""
    with cluster.client() as client:
        expected = {case: Reply(case).receive(client).tokens for case in cases}

    def check(reply):
        whole = expected[reply.case]
        assert reply.tokens == (whole if reply.timing else whole[: len(reply.tokens)]), reply.case

    return check


class Traffic:
    """A thread for each case. On leaving, all must finish, and every reply must pass `check`."""

    def __init__(self, cluster, check, cases=CASES, keep=lambda case: None):
        self.open = {}  # each case's reply that is under way
        self.finished = dict.fromkeys(cases, 0)
        self.errors = []
        self._client, self._check, self._keep = cluster.client(), check, keep
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._loop, args=[case]) for case in cases]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        try:
            self.wait_for_more()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type, *_):
        self._stop.set()
        if error_type:
            self._client.close()
        for thread in self._threads:
            thread.join()
        self._client.close()
        if self.errors and not error_type:
            raise self.errors[0]

    def wait_for_more(self):
        """Until each case's present request has ended."""
        before = dict(self.finished)
        wait_for(
            lambda: self.errors or all(self.finished[case] > n for case, n in before.items()),
            "requests finishing",
        )
        if self.errors:
            raise self.errors[0]

    def _loop(self, case):
        try:
            while not self._stop.is_set():
                self.open[case] = reply = Reply(case)
                self._check(reply.receive(self._client, self._keep(case)))
                self.finished[case] += 1
        except Exception as error:
            self.errors.append(error)

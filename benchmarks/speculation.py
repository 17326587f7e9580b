"""Acceptance and speed-up of each way to speculate, for one greedy stream of SmolLM2-360M.

python -m benchmarks.speculation
"""

import time

from e2e.cluster import FORCED_HANDOFF, Cluster
from tests.checkpoints import SMOL

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("quantity must not be negative")
        subtotal += item.unit_price * item.quantity
    discount = subtotal * 0.1 if subtotal > 100 else 0
    return round((subtotal - discount) * (1 + tax_rate), 2)"""
LETTER = (
    "Dear tenant, the water in the building will be turned off on Monday from nine until noon "
    "while we replace the main valve. Please fill a kettle beforehand, and do not run the washing "
    "machine. If the work ends early we will put a notice in the entrance hall."
)
TASKS = {
    "copy and edit": [
        f"Rewrite this function with `subtotal` renamed to `amount`.\n\n{CODE}",
        f"Repeat this letter word for word, but change Monday to Friday.\n\n{LETTER}",
    ],
    "open questions": [
        "Explain why the sky is blue.",
        "Write a Python function that checks whether a number is prime.",
        "Give me five tips for a job interview.",
    ],
}
METHODS = {"off": {}, "ngram": {}, "draft": {"speculation.draft_model": SMOL}}


def run(cluster, questions):
    """The outputs, the decoding rate, and the tokens drafted and accepted."""
    names = [f"baton_speculation_{kind}_tokens_total" for kind in ("drafted", "accepted")]
    before, outputs, decode_s = [cluster.metric(name) for name in names], [], 0.0
    with cluster.client() as client:
        for question in questions:
            messages = [{"role": "user", "content": question}]
            pieces = client.generate(messages, max_tokens=128, temperature=0)
            outputs.append(list(next(pieces).token_ids))
            began = time.perf_counter()
            outputs[-1] += [token for piece in pieces for token in piece.token_ids]
            decode_s += time.perf_counter() - began
    counts = [cluster.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]
    return outputs, sum(len(output) - 1 for output in outputs) / decode_s, *counts


def main():
    plain = {}
    for method, settings in METHODS.items():
        with Cluster(MODEL, FORCED_HANDOFF | {"speculation.method": method} | settings) as cluster:
            for task, questions in TASKS.items():
                outputs, rate, drafted, accepted = run(cluster, questions)
                plain_outputs, plain_rate = plain.setdefault(task, (outputs, rate))
                print(
                    f"{method:5} {task:14} {rate:6.1f} tokens/s, {rate / plain_rate:.2f}x; "
                    f"{accepted:.0f} of {drafted:.0f} guesses right; "
                    f"{'the same' if outputs == plain_outputs else 'DIFFERENT'} output"
                )


if __name__ == "__main__":
    main()

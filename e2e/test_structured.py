"""Constrained replies from a random model, which gets nothing right unless it is made to."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.checkpoints import STOP_TOKEN, tiny_tokenizer


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, **more):
    return {"type": "array", "items": items, "maxItems": 4} | more


TEXT, FLAG = {"type": "string", "maxLength": 8}, {"type": "boolean"}
SMALL = {"type": "integer", "minimum": -50, "maximum": 50}
LEAVES = [
    TEXT,
    FLAG,
    SMALL,
    {"type": "null"},
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2.25},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 999},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["Zürich", 'a "quote"', 3, None, [1, 2]]},
    {"const": {"k": ["你好", True]}},
    {"type": ["boolean", "null"]},
    {"anyOf": [TEXT, SMALL]},
    {"oneOf": [FLAG, TEXT]},
    {"allOf": [SMALL, {"minimum": 40}]},
]
TREE = record(value=SMALL, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
SCHEMAS = [
    *LEAVES,
    *(record(a=a, b=b) for a, b in zip(LEAVES, LEAVES[5:] + LEAVES, strict=False)),
    *(array(leaf, minItems=1) for leaf in LEAVES[:8]),
    {"type": "array", "prefixItems": [SMALL, TEXT, FLAG], "items": False, "minItems": 3},
    record(name=TEXT, age=SMALL) | {"required": ["age"]},
    record(**{'é "\\/': FLAG, "": SMALL}),
    record(rows=array(record(cells=array(SMALL)))),
    {"$ref": "#/$defs/node", "$defs": {"node": TREE}},
    {"anyOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"})]},
    {"type": "object", "additionalProperties": FLAG, "maxProperties": 2},
    {"type": "object", "properties": {"id": SMALL}, "required": ["id"]},
]
# A random model closes what it has opened only when nudged.
NUDGE = {str(tiny_tokenizer().encode(char)[0]): 4 for char in '"]},'} | {str(STOP_TOKEN): 4}


def ask(cluster, **fields):
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 400, "seed": 0} | fields
    return cluster.http.post("/v1/chat/completions", json=body | {"logit_bias": NUDGE})


def finished(reply):
    assert reply.status_code == 200, reply.text
    choices = reply.json()["choices"]
    return [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_every_finished_reply_validates_for_50_schemas(tiny_cluster):
    def texts_for(schema):
        return finished(ask(tiny_cluster, n=4, response_format=schema_format(schema)))

    assert len(SCHEMAS) == 50
    with ThreadPoolExecutor(8) as pool:
        for schema, texts in zip(SCHEMAS, pool.map(texts_for, SCHEMAS), strict=True):
            assert texts, schema
            for text in texts:
                jsonschema.validate(
                    json.loads(text), schema, format_checker=jsonschema.FormatChecker()
                )


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-f]{3}/\d{2,4}é"}, r"[a-f]{3}/[0-9]{2,4}é"),
        ({"choice": ["red", "red wine", "蓝"]}, "red|red wine|蓝"),
        ({"grammar": 'start: N ("+" N)~1..3\nN: /[1-9]/'}, r"[1-9](\+[1-9]){1,3}"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_the_other_constraints_hold(tiny_cluster, constraint, pattern):
    texts = finished(ask(tiny_cluster, n=6, structured_outputs=constraint))
    assert texts and all(re.fullmatch(pattern, text) for text in texts)


def test_bad_grammars_get_clear_errors_while_another_stream_goes_on(tiny_cluster):
    deep = {}
    for _ in range(100):
        deep = {"items": deep}
    chain = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(3000)} | {"3000": {}}
    bad = [
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"enum": list(range(50_000))}}, "over the limit"),
        ({"json": deep}, "levels deep"),
        ({"json": {"$ref": "#/$defs/0", "$defs": chain}}, "nested too deeply"),
        ({"grammar": "start: <|no_such_token|>"}, "no_such_token"),  # only a worker can tell
    ]
    workers = [row["id"] for row in tiny_cluster.workers()]
    with tiny_cluster.client() as client:
        stream = client.generate("Hello", max_tokens=500, ignore_eos=True)
        first = next(stream)
        for constraint, words in bad:
            reply = ask(tiny_cluster, structured_outputs=constraint)
            assert reply.status_code == 400 and words in reply.json()["error"]["message"]
        pieces = [first, *stream]
    assert (sum(len(piece.token_ids) for piece in pieces), pieces[-1].timing.attempts) == (500, 1)
    assert [row["id"] for row in tiny_cluster.workers()] == workers

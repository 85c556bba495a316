"""Constrained output, judged by jsonschema and re. The tiny model's random bytes try every corner."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from coordinator.api.cases import CHAT, MODEL
from harness import clients
from harness.batch_files import read_records, request_line
from harness.tiny_model import EOS

# Random weights would hardly ever close what they open.
CLOSING = {ord('"'): 4, ord("}"): 2, ord("]"): 2, ord(","): 2, EOS: 4}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
    "required": ["name", "age"],
}


def answers(sdk, count=12, max_tokens=400, seed=1, **fields):
    """The texts of those that ended by themselves."""
    reply = sdk.chat.completions.create(
        model=MODEL,
        messages=CHAT,
        n=count,
        seed=seed,
        max_tokens=max_tokens,
        temperature=5,
        logit_bias={str(token): 5 * bias for token, bias in CLOSING.items()},
        extra_body=fields,
    )
    return [choice.message.content for choice in reply.choices if choice.finish_reason == "stop"]


def in_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def valid_values(schema, texts):
    validator = jsonschema.validators.validator_for(schema)(schema)
    values = [json.loads(text) for text in texts]
    for value in values:
        validator.validate(value)
    return values


def test_real_schemas_are_enforced_or_refused(gorgon, tiny_flags, shared, tmp_path):
    rows = [json.loads(line) for line in (shared / "data" / "schemas.jsonl").read_text().splitlines()]
    fields = {
        "n": 3,
        "seed": 1,
        "temperature": 2,
        "max_tokens": 500,
        "logit_bias": {t: 3 * b for t, b in CLOSING.items()},
    }
    lines = [request_line(row["name"], **fields, **in_schema(row["schema"])) for row in rows]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    gorgon.run(
        "batch",
        *tiny_flags,
        "--drafter",
        "none",
        "--input",
        tmp_path / "in.jsonl",
        "--output",
        tmp_path / "out.jsonl",
    )
    records = {record["custom_id"]: record for record in read_records(tmp_path / "out.jsonl")}
    refused, answered = [], 0
    for row in rows:
        record = records[row["name"]]
        if record["error"]:
            refused.append(record["error"]["message"])
            continue
        choices = record["response"]["body"]["choices"]
        answered += bool(
            valid_values(row["schema"], [one["text"] for one in choices if one["finish_reason"] == "stop"])
        )
    assert len(refused) <= 20 and answered >= 90, refused
    assert [message for message in refused if not re.search(r"schema: \S+ .*enforced", message)] == []


def either(**branches):
    return [
        {"properties": {"kind": {"const": kind}, "v": v}, "required": ["kind", "v"]}
        for kind, v in branches.items()
    ]


OPTIONAL = {"type": "object", "properties": {key: {"type": "boolean"} for key in "abc"}}


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        {"type": "string", "minLength": 2, "maxLength": 5},
        {"type": "string", "minLength": 3},
        {"type": "string", "pattern": '^a["\\\\\\n]+.\\W\\S$'},
        {"type": "string", "pattern": "^x[0-9]+$", "minLength": 3, "maxLength": 4},
        {"type": "string", "pattern": "^s3://"},
        {"type": "integer", "exclusiveMinimum": -7.5, "maximum": 30, "multipleOf": 3},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.25},
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "integer",
            "minimum": 1,
            "exclusiveMinimum": True,
            "maximum": 3,
        },
        {"type": ["string", "integer"], "enum": ["a", "b", 1, 2, 2.5, None, "ccc"], "maxLength": 2},
        {
            "allOf": [
                {"properties": {"a": {"type": "integer", "minimum": 3}}},
                {"properties": {"a": {"maximum": 5}}, "required": ["a", "b"]},
            ]
        },
        {"$ref": "#/$defs/n", "maximum": 4, "$defs": {"n": {"type": "integer", "minimum": 2}}},
        {
            "type": "object",
            "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
            "required": ["next"],
        },
        {"type": "object", "oneOf": either(x={"type": "integer"}, y={"type": "boolean"})},
        {**OPTIONAL, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {**OPTIONAL, "not": {"required": ["a", "b"]}},
        {
            **OPTIONAL,
            "if": {"properties": {"a": {"const": True}}},
            "then": {"required": ["b"]},
            "else": {"required": ["c"]},
        },
        {**OPTIONAL, "dependentRequired": {"a": ["c"]}, "minProperties": 1, "maxProperties": 2},
        {"type": "array", "items": {"enum": ["r", "g", "b"]}, "uniqueItems": True, "minItems": 2},
        {"type": "array", "prefixItems": [{"const": 1}, {"type": "boolean"}], "items": False, "minItems": 1},
        {
            "type": "object",
            "patternProperties": {"^[a-c]$": {"type": "null"}},
            "additionalProperties": False,
            "minProperties": 1,
        },
        {
            "type": "object",
            "propertyNames": {"pattern": "^k[0-9]$"},
            "additionalProperties": {"type": "boolean"},
        },
        # xgrammar alone takes these two objects for the same.
        {
            "properties": {
                key: {"properties": {"title": {"type": kind}}, "required": ["title"]}
                for key, kind in [("a", "null"), ("b", "boolean")]
            },
            "required": ["a", "b"],
        },
    ],
    ids=lambda schema: json.dumps(schema)[-50:],
)
def test_keywords_are_enforced(sdk, schema):
    values = valid_values(schema, answers(sdk, 32, **in_schema(schema)))
    assert len({json.dumps(value) for value in values}) >= 2


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "string", "not": {"pattern": "a"}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}, "oneOf"),
        ({"type": "integer", "if": {"minimum": 2}, "then": {"maximum": 5}}, "if"),
        ({"type": "number", "multipleOf": 0.01}, "multipleOf"),
        ({"type": "string", "pattern": "^(?!a)b$"}, "pattern cannot be enforced: lookaround"),
        (
            {"type": "string", "pattern": "^a+b+$", "maxLength": 5},
            "pattern cannot be enforced: minLength and maxLength",
        ),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"anyOf": [{"$ref": "#"}, {"$ref": "#/anyOf/5"}]}, r"\$ref"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "the schema allows no value"),
        ({"type": "text"}, "type must be"),
        (
            {"allOf": [{"anyOf": [{"minimum": number}, {"maximum": 99}]} for number in range(40)]},
            r"\$ref, anyOf or oneOf",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_keywords_are_refused_by_name(sdk, schema, keyword):
    with pytest.raises(openai.BadRequestError, match=f"schema(:|'s) {keyword}"):
        answers(sdk, **in_schema(schema))


def test_keys_come_in_the_schemas_order(sdk):
    assert {tuple(value) for value in valid_values(PERSON, answers(sdk, **in_schema(PERSON)))} == {
        ("name", "age")
    }


def test_json_objects(sdk):
    assert {type(json.loads(text)) for text in answers(sdk, response_format={"type": "json_object"})} == {
        dict
    }


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"regex": r"\d{2,4}-(é|[^\W\d])+\.?"}, r"\d{2,4}-(é|[^\W\d])+\.?"),
        ({"choice": ["yes", "no", 'a "b"\n', "né"]}, 'yes|no|a "b"\n|né'),
        ({"grammar": 'root ::= "(" item ("," item)* ")"\nitem ::= [0-9] | "x"'}, r"\([0-9x](,[0-9x])*\)"),
        ({"grammar": 'start: "a" DIGIT DIGIT\nDIGIT: /[0-9]/'}, r"a\d\d"),
    ],
    ids=["regex", "choice", "ebnf", "lark"],
)
def test_other_constraints(sdk, field, pattern):
    texts = answers(sdk, structured_outputs=field)
    assert len(set(texts)) >= 2 and [text for text in texts if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structured_outputs": {"grammar": "root ::= missing"}}, 'does not compile.*"missing"'),
        ({"structured_outputs": {"regex": "(a"}}, "regex cannot be enforced.*unclosed"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one of"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        (
            {"structured_outputs": {"regex": "a"}, "logit_bias": {"97": -100}, "bad_words": ["a"]},
            "no token is left",
        ),
    ],
)
def test_bad_constraints_get_400(sdk, fields, words, stream):
    with pytest.raises(openai.BadRequestError, match=words):
        sdk.chat.completions.create(model=MODEL, messages=CHAT, stream=stream, extra_body=fields)


def test_one_answer_on_every_path(gorgon, tiny_flags, server, sdk, stub):
    """Two ranks with drafts, without them, and one rank from the command line."""
    sampling = {"seed": 5, "max_tokens": 200, "top_p": 0.9, "logit_bias": CLOSING}
    constraint = json.dumps({"json": PERSON})
    request = clients.request("x", structured_outputs=constraint, **sampling)
    drafted = stub.Generate(request)
    request.speculate = False
    text = stub.Generate(request).choices[0].text
    assert valid_values(PERSON, [text]) and drafted.choices[0].text == text
    over_http = sdk.completions.create(
        model=MODEL, prompt="x", **sampling, extra_body={"guided_json": PERSON}
    )
    assert over_http.choices[0].text == text
    flags = ["--prompt", "x", "--structured-outputs", constraint, "--logit-bias", json.dumps(CLOSING)]
    flags += ["--seed", 5, "--max-tokens", 200, "--top-p", 0.9]
    for source in (tiny_flags, ["--server", server.grpc]):
        assert gorgon.run("generate", *source, *flags).stdout == text + "\n"


def test_beams_follow_the_grammar(stub):
    request = clients.request(
        structured_outputs=json.dumps({"regex": "[ab]{3}c"}), num_beams=4, n=3, max_tokens=9
    )
    texts = {choice.text for choice in stub.Generate(request).choices}
    assert len(texts) == 3 and all(re.fullmatch("[ab]{3}c", text) for text in texts)


def test_a_grammar_that_compiles_for_long_delays_no_other(server, sdk, stub):
    rules = [f"r{number} ::= r{number + 1}? r{number + 1}? [a-z]?" for number in range(20_000)]
    grammar = "\n".join(["root ::= r0", *rules, 'r20000 ::= "a"'])
    slow = clients.request(structured_outputs=json.dumps({"grammar": grammar}), max_tokens=4)
    call = stub.Generate.future(slow)
    try:
        with ThreadPoolExecutor() as pool:
            assert all(
                pool.map(lambda word: answers(sdk, 1, structured_outputs={"choice": [word]}) == [word], "abc")
            )
        assert not call.done()
    finally:
        call.cancel()
    clients.wait_until_idle(stub)

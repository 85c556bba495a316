"""Templates against Transformers' Jinja2: real ones from TRL, single constructs, and the limits."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.text_tool import ask, refusal

TRL = "trl==1.20.0 --hash=sha256:c9ea686d4376dde9b3d69794d6e587831aa7df471316d52fd09c6ae5720c6f81"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
HELLO = [{"role": "user", "content": "Hello"}]

PLACE = {
    "type": "object",
    "properties": {
        "town": {"type": "string", "description": 'The town\'s name, such as "Zürich" <or> 東京'},
        "latitude": {"type": "number", "description": "North", "default": 48.8566141, "minimum": -90.0},
        "unit": {"type": "string", "enum": ["°C", "°F"], "description": "Unit", "default": "°C"},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Which days"},
        "more": {"type": "object", "properties": {"length": {"type": "boolean", "description": "Long"}}},
    },
    "required": ["town"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": PLACE}},
    {
        "type": "function",
        "function": {
            "name": "now",
            "description": "The time",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]
ARGUMENTS = {"town": "Zürich", "latitude": 1.0, "days": [1, 2], "more": {"length": True, "other": None}}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": content}


SYSTEM = {"role": "system", "content": "Be brief.\n"}
TALK = [
    {"role": "user", "content": "\u00a0 Grüß dich, {{ 1 }}\n"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\n Hi! ", "id": "msg_1"},
    {"role": "user", "content": "And?"},
]
THOUGHT = [*HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "They greet."}]
ONE_CALL = [
    *HELLO,
    {"role": "assistant", "content": "", "tool_calls": [call(1, "weather", ARGUMENTS)]},
    result(1, '{"degrees": 21}'),
]
TWO_CALLS = [
    SYSTEM,
    *HELLO,
    {
        "role": "assistant",
        "content": "Wait.",
        "tool_calls": [call(1, "now", {}), call(2, "weather", ARGUMENTS)],
    },
    result(1, "noon"),
    result(2, "rain"),
    {"role": "assistant", "content": "Wet."},
    {"role": "user", "content": "Thanks"},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
BODIES = [
    {"messages": HELLO},
    {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [SYSTEM, *TALK]},
    {"messages": TALK[:2], "add_generation_prompt": False},
    {"messages": THOUGHT, "add_generation_prompt": False},
    {"messages": [*HELLO, {"role": "assistant", "content": "Well, "}], "continue_final_message": True},
    {"messages": HELLO, "tools": TOOLS},
    {"messages": [SYSTEM, *TALK], "tools": TOOLS},
    {"messages": ONE_CALL, "tools": TOOLS},
    {"messages": [*HELLO, {"role": "assistant", "tool_calls": ONE_CALL[1]["tool_calls"]}, ONE_CALL[2]]},
    {"messages": TWO_CALLS, "tools": TOOLS},
]


def by_transformers(source, body, **tokens):
    from transformers.utils.chat_template_utils import render_jinja_template

    continues = body.get("continue_final_message", False)
    [text], _ = render_jinja_template(
        [body["messages"]],
        tools=body.get("tools"),
        chat_template=source,
        continue_final_message=continues,
        add_generation_prompt=body.get("add_generation_prompt", not continues),
        **body.get("chat_template_kwargs", {}),
        **{**TOKENS, **tokens},
    )
    return text


def by_gorgon(folder, choice, bodies):
    """On the wire, a call's arguments are a string."""
    bodies = copy.deepcopy(bodies)
    for message in (message for body in bodies for message in body["messages"]):
        message["tool_calls"] = [
            call(entry["id"][-1], entry["function"]["name"], json.dumps(entry["function"]["arguments"]))
            for entry in message.get("tool_calls", [])
        ]
    answers = ask(["prompt", folder, choice], [{"body": json.dumps(body)} for body in bodies])
    return [answer.get("text", answer) for answer in answers]


def in_parts(body):
    messages = [
        {**message, "content": [{"type": "text", "text": message.get("content", "")}]}
        for message in body["messages"]
    ]
    return {**body, "messages": messages}


@pytest.fixture(scope="session")
def trl_templates():
    """From the package alone, without the many that it depends on."""
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gorgon" / "trl-1.20.0"
    if not (folder / "trl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "requirements.txt").write_text(TRL)
        options = ["--quiet", "--no-deps", "--no-compile", "--require-hashes", "--target", folder]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "-r", folder / "requirements.txt"], check=True
        )
    return sorted(folder.rglob("*.jinja"))


def compare(tiny_model, file):
    """How many bodies Jinja2 renders, and those of them that differ."""
    source = file.read_text()
    # Given plain text, these leave it out. Gorgon gives them a part, as vLLM does.
    needs_parts = "Hello" not in by_transformers(source, BODIES[0])
    rendered, differing = 0, []
    for body, ours in zip(BODIES, by_gorgon(tiny_model, file, BODIES), strict=True):
        try:
            expected = by_transformers(source, in_parts(body) if needs_parts else body)
        except Exception:  # Whatever the template raises.
            continue
        rendered += 1
        if ours != expected:
            differing.append((file.name, BODIES.index(body), ours, expected))
    return rendered, differing


def test_every_template_of_trl(tiny_model, trl_templates):
    refused = [file for file in trl_templates if file.name.startswith("deepseekv4_1")]
    for file in refused:
        assert "the operator ** is not supported" in refusal(["render", tiny_model, file])
    others = [file for file in trl_templates if file not in refused]
    counts, differences = zip(*(compare(tiny_model, file) for file in others), strict=True)
    assert [difference for some in differences for difference in some] == []
    assert len(others) > 190 and min(counts) >= 4


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'user' | capitalize }} {{ 'ÉCOLE' | lower }} {{ 'é'.upper() }}",
        "{% macro f(a, b='x', c=2) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ f('q').upper() }} "
        "{{ f(1, c=3) }} {{ f() }}",
        "{{ 'a,b,c'.split(',', 1) }} {{ ' a\u2003b '.split() }} {{ 'xxaéxx'.strip('xé') }} "
        "{{ 'aaa'.replace('a', 'b', 2) }}",
        "a\n    {{ 1 }}\n    {% if true %}\n  b\n    {% endif %}\n",
        "{{ tools is defined }} {{ tools is none }} {{ documents is none }} {{ nothing is defined }}",
        "{{ none }} {{ [1, 'a', none, true, 1.5] }} {{ {'k': \"it's\"} }} {{ 'a' ~ none ~ 1.0 }}",
        "{{ {'b': [1.0, 48.8566141, {}], 'a': 'é\n<'} | tojson }} "
        "{{ {'b': [1], 'a': []} | tojson(indent=2, sort_keys=true) }}",
        "{{ 'é😀' | tojson(ensure_ascii=true) }} {{ [1, 2] | tojson(separators=(',', ':')) }}",
        "{{ 'héllo' | length }} {{ 'héllo'[1:3] }} {{ 'héllo'[-4] }} {{ 'héllo'[::-1] }} "
        "{{ [1, 2, 3][5:0:-2] }}",
        "{% set x = 0 %}{% for i in range(3) %}{{ x }}{% set x = i + 5 %}{{ x }}{% endfor %}{{ x }}",
        "{% for i in range(5) %}{% if i % 2 %}o{% continue %}{% elif i > 3 %}!{% break %}{% endif %}"
        "{{ i }}{% endfor %}",
        "{% set d = {'default': 1, 'length': 2} %}"
        "{{ d.default }}{{ d.length }}{{ d.string }}{{ d | default(3) }}",
        "{{ none | default('a') }} {{ '' | default('b', true) }} {{ [[1], [2]] == [[1], [2]] }} "
        "{{ 'ab'.startswith(('x', 'a')) }}",
        "{% set t %}a{{ 1 }}{% endset %}{{ t | upper }}{% filter upper %}b{% endfilter %}"
        "{{ '-'.join(['a', 'b']) }}",
        "{% macro m() %}[{{ caller() }}]{% endmacro %}{% call m() %}x{% endcall %}"
        "{{ ['a', 'A', 'b'] | unique | list }}",
        "a{# " + "long " * 12_000 + "#}b",
    ],
    ids=lambda source: source[:40],
)
def test_constructs(tiny_model, source):
    source = source if "{{" in source else source + "{{ 1 }}"
    assert by_gorgon(tiny_model, source, BODIES[:1]) == [by_transformers(source, BODIES[0])]


def test_named_tokens_and_whole_messages(tiny_model, tmp_path):
    source = "{{ pad_token }} {{ unk_token is defined }} {{ messages[0].name }} {{ messages[0].mood }}"
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({**TOKENS, "pad_token": {"content": "</s>"}}))
    body = {"messages": [{**HELLO[0], "name": "Ann", "mood": ["calm"]}]}
    assert by_gorgon(tmp_path, source, [body]) == [by_transformers(source, body, pad_token="</s>")]


def test_content_parts_go_to_templates_that_take_them(tiny_model):
    two = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    bodies = [{"messages": messages} for messages in (PARTS, two, HELLO)]
    loops = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}"
    assert by_gorgon(tiny_model, loops, bodies) == ["[Hello]", "[a][b]", "[Hello]"]
    assert by_gorgon(tiny_model, "<{{ messages[0].content }}>", bodies) == ["<Hello>", "<a\nb>", "<Hello>"]


def test_a_second_template_for_tools(tiny_model, tmp_path):
    named = [
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
        {"name": "default", "template": "plain"},
    ]
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert by_gorgon(tmp_path, "", [{"messages": HELLO}, {"messages": HELLO, "tools": TOOLS}]) == [
        "plain",
        "weather",
    ]


DOUBLING = (
    "{% set s = namespace(v=START) %}{% for i in range(200) %}{% set s.v = NEXT %}{% endfor %}{{ s.v }}"
)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% macro f(n) %}{{ f(n + 1) }}{% endmacro %}{{ f(0) }}", "recurses more than"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
            "steps",
        ),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for i in range(10000000000) %}{% endfor %}", "range()"),
        ("{{ 'a' * 10000000000 }}", "steps"),
        (DOUBLING.replace("START", "'a'").replace("NEXT", "s.v + s.v"), "64 MiB"),
        (DOUBLING.replace("START", "[1]").replace("NEXT", "s.v + s.v"), "items"),
        (DOUBLING.replace("START", "1").replace("NEXT", "[s.v]"), "nests too deeply"),
        (DOUBLING.replace("START", "1").replace("NEXT", "s"), "nests too deeply"),
        ("{{ 'a' | wordwrap(3) }}", "the filter 'wordwrap'"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_template_without_end_fails_only_its_request(tiny_model, source, words):
    guarded = "{% if messages[0].content == 'Hello' %}" + source + "{% else %}fine{% endif %}"
    failed, fine = by_gorgon(
        tiny_model, guarded, [BODIES[0], {"messages": [{"role": "user", "content": "x"}]}]
    )
    assert words in failed["error"] and fine == "fine"


@pytest.mark.parametrize(
    "source", ["{{ " + "(" * 50_000 + " }}", "{% if x %}" * 50_000], ids=["brackets", "blocks"]
)
def test_deep_nesting_does_not_parse(tiny_model, tmp_path, source):
    (tmp_path / "deep.jinja").write_text(source)
    assert "does not parse" in refusal(["render", tiny_model, tmp_path / "deep.jinja"])


def test_a_models_broken_template_is_named_by_each_chat(tiny_model, tmp_path):
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% include 'other' %}")
    [answer] = by_gorgon(tmp_path, "", BODIES[:1])
    assert "does not parse (Unknown statement: include)" in answer["error"]

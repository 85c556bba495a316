"""What vLLM's clients send, besides constraints and tools."""

import gzip
import json
import shutil

import pytest

from coordinator.api.cases import CHAT, MODEL, PROMPT
from harness.clients import fetch
from harness.tiny_model import BOS, CONTEXT, EOS


def post(server, path="/v1/completions", **body):
    response = fetch(server.http, path, body)
    assert response.status == 200, response.text
    return json.loads(response.text)


def complete(server, **fields):
    return post(server, **{"prompt": PROMPT, "max_tokens": 6, "seed": 1, "return_token_ids": True, **fields})[
        "choices"
    ][0]


def test_a_special_token_as_a_stop_string(server):
    forced = {"logit_bias": {BOS: 100}}
    assert complete(server, **forced)["text"] == ""
    assert complete(server, **forced, skip_special_tokens=False)["text"] == "<s>" * 6
    stopped = complete(server, **forced, stop=["<s>"])
    assert (stopped["text"], stopped["token_ids"], stopped["finish_reason"]) == ("", [BOS], "stop")
    assert complete(server, **forced, stop=["<s>x"])["text"] == ""
    assert complete(server, **forced, stop=["<s><s>"], include_stop_str_in_output=True)["text"] == "<s><s>"


def test_stop_strings_and_tokens_can_stay(server):
    forced = {"logit_bias": {65: 100}, "include_stop_str_in_output": True}
    assert complete(server, **forced, stop="AA")["text"] == "AA"
    assert complete(server, **forced, stop_token_ids=[65])["text"] == "A"


def test_the_tokenizers_end_token_ends_an_answer(gorgon, tiny_flags, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "config.json").write_text(
        json.dumps({**json.loads((model / "config.json").read_text()), "eos_token_id": 0})
    )
    flags = [
        "--model",
        model,
        "--chat",
        "--prompt",
        "Hi",
        "--max-tokens",
        4,
        "--logit-bias",
        json.dumps({EOS: 100}),
    ]
    [choice] = gorgon.json("generate", *tiny_flags, *flags)["results"][0]["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == ([EOS], "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ""},
        {"stop": [""], "bad_words": [""], "top_k": -1, "logit_bias": {}, "best_of": 1},
        {
            "tools": [],
            "tool_choice": "auto",
            "response_format": {"type": "text"},
            "structured_outputs": {"json": None},
        },
        {"store": True, "prediction": {"type": "content", "content": "4"}, "use_beam_search": False},
    ],
)
def test_values_that_change_nothing(server, fields):
    assert complete(server, **fields) == complete(server)


def test_values_that_stand_for_others(server):
    assert complete(server, top_p=0) == complete(server, temperature=0) != complete(server)
    assert complete(server, use_beam_search=True, best_of=3) == complete(server, num_beams=3)
    assert len({tuple(complete(server, seed=-1, temperature=9)["token_ids"]) for _ in range(3)}) > 1
    assert (
        len(complete(server, prompt="x" * (CONTEXT - 20), max_tokens=-1, ignore_eos=True)["token_ids"]) == 20
    )
    assert post(server, prompt=PROMPT, request_id="mine\n1")["id"] == "cmpl-mine\n1"


def test_replayed_histories(server):
    def tokens(*messages):
        return post(server, "/tokenize", messages=[*CHAT, *messages])["tokens"]

    plain = {"role": "assistant", "content": "Hello"}
    extras = {
        "id": "msg_1",
        "reasoning_content": "Hm",
        "refusal": None,
        "annotations": [],
        "tool_calls": None,
        "parsed": {"a": 1},
    }
    assert (
        tokens({**plain, **extras})
        == tokens({**plain, "content": [{"type": "output_text", "text": "Hello"}]})
        == tokens(plain)
    )
    function = {"name": "f", "arguments": "not JSON"}
    new = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "content": "4"},
    ]
    old = [
        {"role": "assistant", "function_call": function},
        {"role": "function", "name": "f", "content": "4"},
    ]
    assert bytes(token for token in tokens(*new) if token < 256) == b"user: Hiassistant: tool: 4assistant: "
    assert tokens(*old) == tokens(*new)


def test_tokenize_detokenize_and_version(gorgon, server):
    answer = post(server, "/tokenize", model=MODEL, prompt="é!", return_token_strs=True)
    assert answer == {
        "count": 3,
        "max_model_len": CONTEXT,
        "tokens": [195, 169, 33],
        "token_strs": ["\ufffd", "\ufffd", "!"],
    }
    chat = {"messages": [*CHAT, {"role": "assistant", "content": "So"}], "continue_final_message": True}
    tokens = post(server, "/tokenize", **chat)["tokens"]
    assert post(server, "/detokenize", tokens=tokens) == {"prompt": "<s>user: Hi</s>assistant: So"}
    assert (
        post(server, "/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
        == tokens
    )
    assert json.loads(fetch(server.http, "/version").text)["version"] in gorgon.run("--version").stdout
    for path, body, status in [
        ("/tokenize", {"prompt": [1]}, 400),
        ("/tokenize", [], 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/tokenize", {**chat, "add_generation_prompt": True}, 400),
        ("/detokenize", {"tokens": [9999]}, 400),
    ]:
        assert fetch(server.http, path, body).status == status


def test_a_gzipped_body_is_refused_by_its_encoding(server):
    response = fetch(server.http, "/v1/completions", gzip.compress(b"{}"), {"Content-Encoding": "gzip"})
    assert response.status == 415 and "gzip" in response.text


def test_cors_is_opt_in(gorgon, tiny_flags, server):
    page = {"Origin": "https://app.example"}
    asking = {
        **page,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    allowed = "Access-Control-Allow-Origin"
    assert fetch(server.http, "/v1/models", headers=page).getheader(allowed) is None
    assert fetch(server.http, "/v1/completions", headers=asking, method="OPTIONS").status == 405

    flags = ["--http", "127.0.0.1:0", "--allow-origin", page["Origin"]]
    with gorgon.serve(*tiny_flags, *flags, env={"GORGON_TOKEN": "secret"}) as guarded:
        preflight = fetch(guarded.http, "/v1/completions", headers=asking, method="OPTIONS")
        assert (preflight.status, preflight.getheader("Access-Control-Allow-Headers")) == (
            200,
            "authorization",
        )
        body = {"prompt": PROMPT, "stream": True}
        answered = fetch(guarded.http, "/v1/completions", body, {**page, "Authorization": "Bearer secret"})
        refused = fetch(guarded.http, "/v1/completions", body, page)
        assert [(one.status, one.getheader(allowed)) for one in (answered, refused)] == [
            (200, page["Origin"]),
            (401, page["Origin"]),
        ]
        stranger = fetch(
            guarded.http,
            "/v1/completions",
            headers={**asking, "Origin": "https://other.example"},
            method="OPTIONS",
        )
        assert (stranger.status, stranger.getheader(allowed)) == (401, None)
    assert (
        "--allow-origin"
        in gorgon.run("serve", *tiny_flags, "--allow-origin", "app.example/", expect=2).stderr
    )

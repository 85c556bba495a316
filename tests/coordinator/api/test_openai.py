"""The OpenAI routes, through the stock SDK."""

import json

import openai
import pytest

from coordinator.api.cases import CHAT, MODEL, PROMPT, SEEDED
from harness.clients import fetch, request
from harness.tiny_model import CONTEXT, EOS

BODY = {**SEEDED, "return_token_ids": True}


def complete(sdk, prompt=PROMPT, body=BODY, **options):
    return sdk.completions.create(model=MODEL, prompt=prompt, extra_body=body, **options)


def chat(sdk, messages=CHAT, body=BODY, **options):
    return sdk.chat.completions.create(model=MODEL, messages=messages, extra_body=body, **options)


def test_models(sdk):
    assert [model.id for model in sdk.models.list()] == [MODEL]
    assert sdk.models.retrieve(MODEL).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError) as caught:
        sdk.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"


def test_a_completion_has_the_tokens_of_grpc(sdk, reference):
    answer = complete(sdk)
    (choice,) = answer.choices
    assert (choice.token_ids, choice.text) == (reference.token_ids, reference.text)
    assert (answer.object, answer.model, choice.finish_reason) == ("text_completion", MODEL, "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(PROMPT), len(PROMPT) + 24)
    assert 1 <= answer.usage.steps <= 24


def test_a_stream_ends_with_its_usage(sdk, reference):
    *chunks, last = complete(sdk, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [token for choice in choices for token in choice.token_ids] == reference.token_ids
    assert "".join(choice.text for choice in choices) == reference.text
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert last.choices == [] and last.usage.completion_tokens == 24


def test_continuous_usage_counts_each_chunk(sdk):
    sent = 0
    for chunk in complete(sdk, stream=True, stream_options={"continuous_usage_stats": True}):
        sent += len(chunk.choices[0].token_ids)
        assert chunk.usage.completion_tokens == sent
    assert sent == 24


def test_a_chat_has_the_tokens_of_grpc_whole_and_streamed(sdk, stub):
    expected = stub.Generate(request(CHAT, **SEEDED, n=2, logprobs=3)).choices
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"n": 2, "logprobs": True, "top_logprobs": 3}
    whole = chat(sdk, parts, **options)
    with sdk.chat.completions.stream(model=MODEL, messages=CHAT, extra_body=SEEDED, **options) as stream:
        for _ in stream:
            pass
        assembled = stream.current_completion_snapshot
    assert whole.object == "chat.completion"
    assert [choice.token_ids for choice in whole.choices] == [choice.token_ids for choice in expected]
    for answer in (whole, assembled):
        for choice, wanted in zip(answer.choices, expected, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
            scores = choice.logprobs.content
            assert [score.logprob for score in scores] == pytest.approx([s.logprob for s in wanted.logprobs])
            assert all(len(score.top_logprobs) == 3 for score in scores)
            assert all(
                s.bytes == [token] for s, token in zip(scores, wanted.token_ids, strict=True) if token < 256
            )


@pytest.mark.parametrize("extra", [{"type": "text"}, {"refusal": None, "tool_calls": [], "reasoning": ""}])
def test_message_fields_that_say_nothing_are_accepted(sdk, extra):
    assert chat(sdk, [{**CHAT[0], **extra}]).choices[0].token_ids == chat(sdk).choices[0].token_ids


def test_choices_are_numbered_across_prompts(sdk, reference):
    answer = complete(sdk, [[1, 2], list(PROMPT.encode())], n=2)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert answer.choices[2].token_ids == reference.token_ids
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2 + len(PROMPT), 4 * 24)


@pytest.mark.parametrize("stream", [False, True])
def test_five_echoed_tokens_and_one_more_give_six_logprobs(sdk, stub, stream):
    tokens = list(b"abcde")
    answer = complete(sdk, tokens, None, echo=True, logprobs=1, max_tokens=1, temperature=0, stream=stream)
    (choice,) = [choice for part in (answer if stream else [answer]) for choice in part.choices]
    expected = stub.Generate(request(tokens, logprobs=1, prompt_logprobs=1, max_tokens=1, temperature=0))
    scores = [score.logprob for score in [*expected.prompt_logprobs, *expected.choices[0].logprobs]]
    logprobs = choice.logprobs
    assert (
        len(logprobs.token_logprobs) == 6 and logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    )
    assert logprobs.token_logprobs[1:] == pytest.approx(scores)
    assert logprobs.tokens[:5] == list("abcde") and logprobs.text_offset == [0, 1, 2, 3, 4, 5]
    assert logprobs.top_logprobs[5] == {logprobs.tokens[5]: logprobs.token_logprobs[5]}
    assert choice.text == "abcde" + expected.choices[0].text


def test_an_echo_may_ask_for_no_tokens(sdk):
    assert complete(sdk, "é", None, echo=True, max_tokens=0).choices[0].text == "é"
    logprobs = complete(sdk, "é", None, echo=True, max_tokens=0, logprobs=0).choices[0].logprobs
    assert logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9"]


def test_echoed_offsets_are_places_in_the_text(sdk):
    def offsets(prompt):
        return (
            complete(sdk, prompt, None, echo=True, max_tokens=1, logprobs=0).choices[0].logprobs.text_offset
        )

    assert offsets("a</s>b") == [0, 1, 5, 6]
    assert offsets([ord("a"), EOS, ord("b")]) == [0, 1, 1, 2]


def test_echoed_offsets_skip_the_space_that_encoding_adds(gorgon, tiny_flags, tiny_model, tmp_path):
    tokenizer = json.loads((tiny_model / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Prepend", "prepend": " "}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with gorgon.serve(*tiny_flags, "--tokenizer", tmp_path, "--http", "127.0.0.1:0") as server:
        body = {"prompt": "a b", "echo": True, "max_tokens": 1, "logprobs": 0}
        logprobs = json.loads(fetch(server.http, "/v1/completions", body).text)["choices"][0]["logprobs"]
    assert logprobs["tokens"][:4] == list(" a b") and logprobs["text_offset"] == [0, 0, 1, 2, 3]


def test_defaults_and_other_spellings(sdk):
    endless = {"ignore_eos": True}
    assert complete(sdk, body=endless).usage.completion_tokens == 16
    neutral = {"tools": [], "response_format": {"type": "text"}, "stop": None, "user": "u", "seed": -1}
    assert chat(sdk, body=endless, max_completion_tokens=3, **neutral).usage.completion_tokens == 3
    stopped = complete(sdk, body=None, logit_bias={"65": 100}, stop="AA").choices[0]
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


def test_prompt_logprobs_are_keyed_by_token_id(sdk):
    first, second = complete(sdk, "ab", {"prompt_logprobs": 2}, max_tokens=1).choices[0].prompt_logprobs
    assert first is None and second["98"]["decoded_token"] == "b"
    assert {1, 2} <= {entry["rank"] for entry in second.values()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("call", "body", "words"),
    [
        (chat, {"tools": [{"type": "custom"}]}, r"tools\[0\].type"),
        (chat, {"response_format": {"type": "xml"}}, "response_format.type"),
        (
            chat,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            r"messages\[0\].content",
        ),
        (chat, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        (chat, {"messages": []}, "messages"),
        (chat, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (complete, {"temprature": 1}, "unknown field.*temprature"),
        (complete, {"temperature": "hot"}, "temperature must be a number"),
        (complete, {"max_tokens": 1 << 40}, "max_tokens must be an integer"),
        (complete, {"n": 0}, "n must be from 1"),
        (complete, {"n": 1024, "echo": True, "logprobs": 64, "prompt": "x" * 999}, "n is too large"),
        (complete, {"best_of": 2}, "best_of"),
        (complete, {"logit_bias": {"a": 1}}, "logit_bias"),
        (complete, {"prompt": [1, "a"]}, "prompt"),
        (complete, {"prompt": ["a"] * 1025}, "prompt.*1024"),
        (complete, {"prompt": ["fine", "x" * 2 * CONTEXT]}, f"prompt.*{CONTEXT}"),
    ],
)
def test_bad_fields_get_400_before_any_stream(sdk, call, body, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        call(sdk, body=body, stream=stream)
    assert caught.value.type == "invalid_request_error"

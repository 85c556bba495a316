"""gorgon.v1.Gorgon, through stock grpcio and grpcurl."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from coordinator.api.cases import CHAT, ENDLESS, MODEL, PROMPT, SEEDED
from harness import clients
from harness.clients import pb, request, token_ids, wait_until_idle
from harness.tiny_model import BOS, CONTEXT, EOS, VOCAB


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code(), caught.value.details()


def test_a_stream_adds_up_to_the_unary_answer(stub, reference):
    responses = list(stub.GenerateStream(request(**SEEDED)))
    choices = [choice for response in responses for choice in response.choices]
    assert token_ids(responses) == reference.token_ids
    assert "".join(choice.text for choice in choices) == reference.text
    assert [choice.finish_reason for choice in choices] == [""] * (len(choices) - 1) + ["length"]
    assert [r.HasField("usage") for r in responses] == [False] * (len(responses) - 1) + [True]
    usage = responses[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(PROMPT), 24)
    assert len(responses) <= usage.steps <= 24


def test_the_three_kinds_of_prompt_agree(stub):
    tokens = list(stub.Tokenize(pb.TokenizeRequest(chat={"messages": CHAT})).token_ids)
    assert tokens == [BOS, *b"user: Hi", EOS, *b"assistant: "]
    text = stub.Detokenize(pb.DetokenizeRequest(token_ids=tokens, skip_special_tokens=False)).text
    assert text == "<s>user: Hi</s>assistant: "
    answers = [
        stub.Generate(request(prompt, **SEEDED)).choices[0].token_ids for prompt in (CHAT, tokens, text)
    ]
    assert answers[0] == answers[1] == answers[2]


def test_zero_differs_from_unset(stub):
    def answers(**sampling):
        requests = [request(max_tokens=16, ignore_eos=True, **sampling)] * 2
        return {tuple(stub.Generate(one).choices[0].token_ids) for one in requests}

    assert len(answers(temperature=0)) == len(answers(seed=0)) == 1
    assert len(answers()) == 2


def test_choices_and_scores(stub):
    response = stub.Generate(request(**SEEDED, n=3, logprobs=2, prompt_logprobs=1))
    assert [choice.index for choice in response.choices] == [0, 1, 2]
    assert bytes(list(response.prompt_token_ids)).decode() == PROMPT
    assert [len(score.top) for score in response.prompt_logprobs] == [1] * (len(PROMPT) - 1)
    for choice in response.choices:
        assert [len(score.top) for score in choice.logprobs] == [2] * 24
        assert choice.cumulative_logprob == pytest.approx(sum(score.logprob for score in choice.logprobs))


def test_lists_maps_and_named_values_reach_the_engine(stub):
    forced = stub.Generate(request(max_tokens=9, logit_bias={65: 100}, stop=["AAA"])).choices[0]
    assert (forced.text, forced.token_ids, forced.finish_reason) == ("", [65] * 3, "stop")
    beams = stub.Generate(request(max_tokens=4, num_beams=3, n=2, early_stopping="never")).choices
    assert beams[0].beam_score >= beams[1].beam_score != 0


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (pb.GenerateRequest(), ["prompt", "required"]),
        (request(""), ["prompt", "empty"]),
        (request([]), ["prompt"]),
        (request([1, VOCAB]), ["prompt", str(VOCAB - 1)]),
        (request("x" * (CONTEXT + 1)), ["prompt", str(CONTEXT)]),
        (request("x" * (5 << 20)), ["prompt", "context length", str(CONTEXT)]),
        (request(top_p=1.5), ["top_p", "1"]),
        (request(temperature=float("nan")), ["temperature"]),
        (request(max_tokens=-1), ["max_tokens"]),
        (request(acceptance="loose"), ["acceptance", "typical"]),
        (request(stop=["x"] * 65), ["stop", "64"]),
        (request(logit_bias={-3: 1}), ["logit_bias"]),
        (
            pb.GenerateRequest.FromString(request().SerializeToString() + b"\xf8\x07\x01"),
            ["field number 127"],
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_bad_request_is_refused_and_disturbs_no_other(stub, reference, message, words):
    neighbour = stub.Generate.future(request(**SEEDED))
    for call in (lambda: stub.Generate(message), lambda: list(stub.GenerateStream(message))):
        code, details = refusal(call)
        assert code == grpc.StatusCode.INVALID_ARGUMENT
        assert all(word in details for word in words), details
    assert neighbour.result().choices[0].token_ids == reference.token_ids


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Tokenize"])
def test_text_that_is_not_utf8_is_refused(server, method):
    with clients.channel(server.grpc) as channel:
        code, details = refusal(
            lambda: list(channel.unary_stream(f"/gorgon.v1.Gorgon/{method}")(b"\n\x01\xff"))
        )
    assert code == grpc.StatusCode.INVALID_ARGUMENT and "UTF-8" in details


def test_text_calls_check_their_input(stub):
    assert stub.Tokenize(pb.TokenizeRequest(text="")).token_ids == []
    assert len(stub.Tokenize(pb.TokenizeRequest(text="x" * 30 * CONTEXT)).token_ids) == 30 * CONTEXT
    for call in (
        lambda: stub.Tokenize(pb.TokenizeRequest()),
        lambda: stub.Tokenize(pb.TokenizeRequest(text="x" * (3 << 20))),
        lambda: stub.Detokenize(pb.DetokenizeRequest(token_ids=[-1])),
    ):
        assert refusal(call)[0] == grpc.StatusCode.INVALID_ARGUMENT


def test_cancelling_returns_every_page(stub):
    stream = stub.GenerateStream(request(**ENDLESS))
    next(stream)
    assert stub.GetInfo(pb.GetInfoRequest()).load.open_calls >= 1
    stream.cancel()
    wait_until_idle(stub)


def test_500_short_deadlines_return_every_page(stub, reference):
    generator = random.Random(0)
    message = request(max_tokens=2000, n=4, ignore_eos=True)
    calls = [
        (stub.Generate.future if index % 2 else stub.GenerateStream)(
            message, timeout=generator.uniform(0.001, 0.05)
        )
        for index in range(500)
    ]
    for stream in calls[::2]:
        refusal(lambda stream=stream: list(stream))
    assert {call.code() for call in calls} <= {grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}
    wait_until_idle(stub)
    assert stub.Generate(request(**SEEDED)).choices[0].token_ids == reference.token_ids


def test_info_and_health(server, stub):
    info = stub.GetInfo(pb.GetInfoRequest())
    assert (info.model, info.ranks, info.vocab_size, info.context_length) == (MODEL, 2, VOCAB, CONTEXT)
    assert info.end_token_ids == [EOS] and info.has_chat_template and info.max_tree_nodes > 1
    with clients.channel(server.grpc) as channel:
        for service in ("", "gorgon.v1.Gorgon"):
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert health.status == health.SERVING
        unknown = health_pb2_grpc.HealthStub(channel).Check.future(health_pb2.HealthCheckRequest(service="x"))
        assert unknown.code() == grpc.StatusCode.NOT_FOUND


def test_grpcurl_needs_only_reflection(server, reference):
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    grpcurl = shutil.which("grpcurl") or shutil.which(cache / "gorgon/grpcurl/bin/grpcurl")
    if not grpcurl:
        pytest.skip("grpcurl is not installed")

    def run(*arguments):
        return subprocess.check_output([grpcurl, "-plaintext", *arguments], text=True)

    services = {"gorgon.v1.Gorgon", "inference.GRPCInferenceService", "grpc.health.v1.Health"}
    assert services <= set(run(server.grpc, "list").split())
    body = json.dumps({"prompt": PROMPT, "sampling": SEEDED})
    answer = json.loads(run("-d", body, server.grpc, "gorgon.v1.Gorgon/Generate"))
    assert answer["choices"][0]["token_ids"] == reference.token_ids


def test_prompts_stay_out_of_the_log(server, stub):
    stub.Generate(request("a private matter", max_tokens=2))
    refusal(lambda: stub.Generate(request("a private matter", top_p=7)))
    assert "serving" in server.stderr and "private matter" not in server.stderr + server.stdout

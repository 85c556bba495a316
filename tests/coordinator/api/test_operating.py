"""What an operator can see: refusals, request lines, and the model's own faults."""

import json
import re
from datetime import datetime

import grpc
import openai
import pytest

from harness import clients
from harness.clients import Metrics, fetch, request
from harness.program import errors_in, wait_until
from harness.tiny_model import write_model

SECRET = "a-secret-prompt"
HEADERS = {"Authorization": "Bearer made-up"}
METADATA = [("authorization", "Bearer made-up")]


@pytest.fixture(scope="module")
def watched(gorgon, tiny_flags):
    flags = ["--http", "127.0.0.1:0", "--log-requests", "--log-format", "json", "--max-open-requests", 1]
    with (
        gorgon.serve(*tiny_flags, *flags, env={"GORGON_TOKEN": "made-up"}) as server,
        clients.channel(server.grpc) as channel,
    ):
        server.stub = clients.pb_grpc.GorgonStub(channel)
        yield server
        assert SECRET not in server.stderr


def line_of(server, request_id):
    def find():
        lines = [json.loads(line) for line in server.stderr.split("\n")[:-1]]
        return [line for line in lines if line.get("id") == request_id]

    [line] = wait_until(find, f"the line of {request_id}")
    assert line["level"] == "info" and datetime.fromisoformat(line["time"]).tzinfo
    return line


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/v1/completions", {"prompt": SECRET, SECRET: 1}, HEADERS, 400, "invalid"),
        ("/v1/completions", {"prompt": SECRET}, {}, 401, "unauthenticated"),
        ("/v1/completions", {"prompt": SECRET, "model": SECRET}, HEADERS, 404, "not_found"),
        (f"/{SECRET}", None, HEADERS, 404, "not_found"),
        (
            "/v1/completions",
            {"prompt": "a", "n": 1024, "min_tokens": 2000, "logprobs": 64},
            HEADERS,
            413,
            "too_large",
        ),
        ("/v1/completions", {"prompt": ["a"] * 1024, "min_tokens": 2000}, HEADERS, 429, "queue_full"),
    ],
)
def test_refusals_are_counted_by_cause_and_logged(watched, path, body, headers, status, cause):
    before = Metrics(watched.http, HEADERS)
    response = fetch(watched.http, path, body, headers)
    line = line_of(watched, response.getheader("X-Request-Id"))
    assert (response.status, line["status"], line["refused"]) == (status, str(status), cause)
    after = Metrics(watched.http, HEADERS)
    for name, labels in [("refusals", {"cause": cause}), ("requests", {"outcome": "refused"})]:
        assert (
            after.total(f"gorgon:{name}_total", **labels)
            == before.total(f"gorgon:{name}_total", **labels) + 1
        )
    wait_until(
        lambda: not Metrics(watched.http, HEADERS).total("vllm:num_requests_running"), "an empty queue"
    )


def test_a_clients_own_id_is_echoed_and_stays_text(watched):
    given = 'mine", "level": "error'
    with openai.OpenAI(base_url=f"http://{watched.http}/v1", api_key="made-up") as sdk:
        options = {"extra_headers": {"X-Request-Id": given}, "extra_body": {"ignore_eos": True}}
        answer = sdk.completions.create(model="", prompt=SECRET, max_tokens=3, **options)
    line = line_of(watched, given)
    assert answer._request_id == given and "refused" not in line
    assert (line["route"], line["status"]) == ("POST /v1/completions", "200")
    assert (line["prompt_tokens"], line["completion_tokens"]) == (len(SECRET), 3)
    made = fetch(watched.http, "/health", headers={"X-Request-Id": "x" * 200}).getheader("X-Request-Id")
    assert re.fullmatch("[0-9a-f]{32}", made)


def test_grpc_calls_have_ids_and_lines_too(watched):
    for top_p, status in [(1, "OK"), (2, "INVALID_ARGUMENT")]:
        metadata = [*METADATA, ("x-request-id", status)]
        call = watched.stub.Generate.future(request(SECRET, max_tokens=1, top_p=top_p), metadata=metadata)
        assert call.code().name == status == dict(call.initial_metadata())["x-request-id"]
        line = line_of(watched, status)
        assert (line["route"], line["status"]) == ("/gorgon.v1.Gorgon/Generate", status)
    assert line["refused"] == "invalid"


def test_log_levels(gorgon, tiny_flags):
    command = ["generate", *tiny_flags, "--prompt", "a", "--max-tokens", 1]
    assert re.search(r"^\d{4}-\d\d-\d\d [\d:]{8} info: ", gorgon.run(*command).stderr, re.MULTILINE)
    assert "info: " not in gorgon.run(*command, "--log-level", "warning").stderr
    failure = gorgon.run("generate", "--log-format", "json", "--log-level", "loud", expect=2)
    assert "loud" in json.loads(failure.stderr)["message"]


@pytest.mark.parametrize("tensor", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_a_nan_in_the_weights_is_the_servers_fault(gorgon, tiny_flags, tmp_path, tensor):
    model = write_model(tmp_path / "model", nan_in=tensor)
    with (
        gorgon.serve(*tiny_flags, "--model", model, "--http", "127.0.0.1:0") as server,
        clients.channel(server.grpc) as channel,
    ):
        for fields in [{}, {"logit_bias": {"5": -100}}, {"num_beams": 2}, {"prompt_logprobs": 0}]:
            response = fetch(server.http, "/v1/completions", {"prompt": "ab", **fields})
            assert (
                response.status == 500 and "not finite" in response.text and "logit_bias" not in response.text
            )
        assert (
            clients.pb_grpc.GorgonStub(channel).Generate.future(request()).code() == grpc.StatusCode.INTERNAL
        )
        assert Metrics(server.http).total("gorgon:non_finite_logits_total") == 5
        assert "not finite" in errors_in(server.stderr)[0]

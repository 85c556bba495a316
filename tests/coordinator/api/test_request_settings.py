"""A request's own tree, window and token sequences reach the engine from every kind of client."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton

from coordinator.api.cases import MODEL, PROMPT
from harness import clients
from harness.batch_files import request_line, tokens_by_id
from harness.program import errors_in

BASE = {"max_tokens": 60, "seed": 3, "temperature": 0.5, "ignore_eos": True}
WINDOW = {"attention_window": 20, "sink_tokens": 3}


def flags_of(fields):
    return [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in fields.items()]


@pytest.fixture(scope="module")
def case(gorgon, tiny_flags):
    """Fields, and the tokens of an engine that has that window itself."""

    def tokens(**fields):
        answer = gorgon.json("generate", *tiny_flags, "--prompt", PROMPT, *flags_of(BASE | fields), ranks=2)
        return answer["results"][0]["choices"][0]["token_ids"]

    windowed = tokens(**WINDOW)
    fields = {**WINDOW, "bad_token_sequences": [windowed[30:33]]}
    banned = tokens(**fields)
    assert tokens()[:30] != windowed[:30] and windowed != banned
    fields |= {"stop_token_sequences": [[1, 1, 1], banned[46:50]]}
    return {**BASE, **fields, "medusa_choices": [[0], [1, 0]], "medusa_heads_top_k": [2, 1]}, banned[:50]


def test_http(server, case):
    fields, expected = case
    response = clients.fetch(
        server.http, "/v1/completions", {"prompt": PROMPT, "return_token_ids": True, **fields}
    )
    choice = json.loads(response.text)["choices"][0]
    assert (choice["token_ids"], choice["finish_reason"]) == (expected, "stop")


def test_grpc(stub, case):
    fields, expected = case
    messages = {name: [{"ids": ids} for ids in fields[name]] for name in fields if name.endswith("sequences")}
    messages["medusa_choices"] = [{"ranks": path} for path in fields["medusa_choices"]]
    assert clients.token_ids(stub.GenerateStream(clients.request(PROMPT, **fields | messages))) == expected


def test_generate_with_a_server(gorgon, server, case):
    fields, expected = case
    answer = gorgon.json("generate", "--server", server.grpc, "--prompt", PROMPT, *flags_of(fields))
    assert answer["results"][0]["choices"][0]["token_ids"] == expected
    too_deep = ["--medusa-choices", json.dumps([[0] * 7])]
    refused = gorgon.run("generate", "--server", server.grpc, "--prompt", PROMPT, *too_deep, expect=2)
    assert "needs 5 heads" in errors_in(refused.stderr)[0]


def test_kserve(server, case):
    fields, expected = case
    prompt = triton.InferInput("text_input", [1], "BYTES")
    prompt.set_data_from_numpy(np.array([PROMPT], dtype=object))
    parameters = {name: json.dumps(value) for name, value in fields.items()}
    with triton.InferenceServerClient(server.grpc) as client:
        assert (
            client.infer(MODEL, [prompt], parameters=parameters).as_numpy("output_ids").flatten().tolist()
            == expected
        )


def test_batch(gorgon, tiny_flags, case, tmp_path):
    fields, expected = case
    (tmp_path / "in.jsonl").write_text(request_line("a", PROMPT, **fields))
    gorgon.run(
        "batch", *tiny_flags, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", ranks=2
    )
    assert tokens_by_id(tmp_path / "out.jsonl") == {"a": expected}


@pytest.mark.parametrize("value", [[1, 2], 1, "/etc/passwd", [[1.5]], [[[1]]], {"a": [1]}])
@pytest.mark.parametrize("name", ["stop_token_sequences", "medusa_choices"])
def test_other_shapes_are_refused_by_name(server, name, value):
    response = clients.fetch(server.http, "/v1/completions", {"prompt": PROMPT, name: value})
    assert response.status == 400 and name in response.text

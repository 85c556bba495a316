"""Each way to overload a server, with its default limits and under a cap on its memory."""

import json
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import service_pb2

from coordinator.api.overload import inputs
from coordinator.api.overload.inputs import EXHAUSTED, HEADERS, METADATA, metric, peak_mib
from harness import clients
from harness.clients import fetch
from harness.program import wait_until

SHORT = {"prompt": "a", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with inputs.serve(inputs.write_long_model(tmp_path_factory.mktemp("long") / "model")) as server:
        yield server


@pytest.fixture
def capped(running):
    """`growth()` is its peak memory since the test began, in MiB. It must give all of its budget back."""
    Path(f"/proc/{running.rank_pid(0)}/clear_refs").write_text("5")
    before = peak_mib(running)
    running.growth = lambda: peak_mib(running) - before
    yield running
    wait_until(lambda: metric(running, "gorgon:open_calls") == 0, "every call to end")
    wait_until(lambda: metric(running, "gorgon:request_memory_bytes") == 0, "the budget to be free")
    assert peak_mib(running) < 1024


def generate(server, **options):
    with clients.channel(server.grpc) as channel:
        stub = clients.pb_grpc.GorgonStub(channel)
        return stub.Generate(clients.request(**SHORT, stop=["-" * 900]), metadata=METADATA, **options)


@pytest.mark.parametrize(
    "send",
    [
        inputs.empty_inputs,
        inputs.unknown_fields_without_the_token,
        inputs.gzipped_message,
        inputs.million_messages,
    ],
)
def test_what_would_unfold_to_gigabytes_is_refused_first(capped, send):
    send(capped)
    assert capped.growth() < 128


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_messages_are_answered(capped, compression):
    assert generate(capped, compression=compression) == generate(capped)


def test_ten_million_scores_are_answered_in_bounded_memory(capped):
    assert inputs.many_scored_choices(capped) == 200
    assert capped.growth() < 160


def test_a_long_prompts_scores_take_less_memory_than_their_text(capped):
    assert inputs.scored_long_prompt(capped) == 200
    assert capped.growth() < 64


def test_an_answer_that_could_never_fit_is_refused_at_once(capped):
    body = {"prompt": "a", "n": 1024, "max_tokens": 2000, "logprobs": 64, "ignore_eos": True}
    response = fetch(capped.http, "/v1/completions", body, HEADERS)
    assert response.status == 413 and "--max-request-memory" in response.text


def test_a_prompt_that_kserve_would_repeat_a_thousand_times_is_refused(capped):
    message = service_pb2.ModelInferRequest(model_name="vllm_model")
    for name, value in [("text_input", b"-" * 1_000_000), ("sampling_parameters", b'{"n": 1024}')]:
        message.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(value)
    assert inputs.infer_code(capped, message.SerializeToString(), metadata=METADATA) == EXHAUSTED


def test_unfinished_bodies_share_one_budget(capped):
    assert inputs.unfinished_bodies(capped)[b"429"] == 170 - 12
    assert capped.growth() < 420


def test_queued_requests_share_it_too(capped):
    before = metric(capped, "gorgon:refusals_total", cause="memory_full")
    codes = inputs.queue_of_draft_logits(capped)
    assert set(codes) == {EXHAUSTED, grpc.StatusCode.CANCELLED}
    assert metric(capped, "gorgon:refusals_total", cause="memory_full") > before
    assert capped.growth() < 700


def test_slow_preparation_holds_up_nobody_and_ends_with_its_client(capped):
    def requests_open():
        return metric(capped, "vllm:num_requests_running") + metric(capped, "vllm:num_requests_waiting")

    before = metric(capped, "gorgon:requests_total", outcome="cancelled")
    with inputs.many_bad_words(capped):
        wait_until(lambda: requests_open() >= 2, "the first prompts to be admitted")
        assert fetch(capped.http, "/health").status == 200
        assert fetch(capped.http, "/v1/completions", SHORT, HEADERS).status == 200
    wait_until(lambda: metric(capped, "gorgon:open_calls") + requests_open() == 0, "the work to end")
    assert 2 <= metric(capped, "gorgon:requests_total", outcome="cancelled") - before < 2 * 1024


def test_a_far_too_long_prompt_is_not_tokenized(capped):
    # The longest token has 128 bytes, so its size alone does not show that it is too long.
    response = fetch(capped.http, "/v1/completions", {"prompt": "ab" * 2_000_000}, HEADERS)
    assert response.status == 400 and "4000000 bytes cannot fit" in response.text
    fitting = fetch(capped.http, "/v1/completions", {"prompt": "-" * 128 * 3000, "max_tokens": 1}, HEADERS)
    assert json.loads(fitting.text)["usage"]["prompt_tokens"] == 3000


@pytest.mark.parametrize("send", [inputs.endless_templates, inputs.long_penalized_output])
def test_long_work_ends_in_little_memory(capped, send):
    send(capped)
    assert capped.growth() < 64


def test_a_short_request_ends_while_a_thousand_choices_run(capped):
    alone = generate(capped)
    with inputs.thousand_choices(capped) as call:
        wait_until(lambda: metric(capped, "gorgon:kv_pages", state="used") > 32, "the choices to run")
        assert generate(capped) == alone
        assert not call.done()


@pytest.mark.parametrize(("port", "greeting"), [("http", b""), ("grpc", b""), ("http", b"GET /hea")])
def test_idle_connections_give_way(capped, port, greeting):
    before = metric(capped, "gorgon:dropped_connections_total")
    with inputs.idle_connections(getattr(capped, port), greeting, 2 * inputs.DESCRIPTORS):
        wait_until(lambda: metric(capped, "gorgon:dropped_connections_total") > before, "a shortage")
        assert len(generate(capped, wait_for_ready=True).choices[0].token_ids) == 4
        assert fetch(capped.http, "/health").status == 200


def test_grpc_recovers_from_too_many_clients(capped):
    before = metric(capped, "gorgon:dropped_connections_total")
    with inputs.idle_connections(capped.grpc, HTTP2_GREETING):
        wait_until(lambda: metric(capped, "gorgon:dropped_connections_total") > before, "a shortage")
        assert fetch(capped.http, "/health").status == 200
    assert len(generate(capped, wait_for_ready=True).choices[0].token_ids) == 4

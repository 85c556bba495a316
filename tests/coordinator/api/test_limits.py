"""The caps on the queue, on calls, on messages and on unread output."""

import json

import grpc
import pytest

from coordinator.api.cases import BULKY, ENDLESS, SEEDED
from harness import clients
from harness.clients import Metrics, connect, fetch, pb, post_bytes, read_to_end, request, wait_until_idle
from harness.program import wait_until


@pytest.fixture(scope="module")
def strict(gorgon, tiny_flags):
    limits = ["--max-open-requests", 2, "--max-open-calls", 3]
    limits += ["--max-message-bytes", 10_000, "--max-unread-bytes", 1_000_000]
    with (
        gorgon.serve(*tiny_flags, *limits, "--http", "127.0.0.1:0") as server,
        clients.channel(server.grpc) as channel,
    ):
        server.stub = clients.pb_grpc.GorgonStub(channel)
        yield server


@pytest.fixture(autouse=True)
def ends_idle(strict):
    yield
    wait_until_idle(strict.stub)


def exhausted(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return caught.value.details()


def cancelled(server):
    return Metrics(server.http).total("gorgon:requests_total", outcome="cancelled")


def test_a_full_queue_refuses_on_both_listeners(strict):
    calls = [strict.stub.Generate.future(request(**ENDLESS)) for _ in range(2)]

    def both_admitted():
        load = strict.stub.GetInfo(pb.GetInfoRequest()).load
        return load.running_requests + load.waiting_requests == 2

    wait_until(both_admitted, "the queue to fill")
    assert "queue is full" in exhausted(lambda: strict.stub.Generate(request()))
    response = fetch(strict.http, "/v1/completions", {"prompt": "a", "stream": True})
    assert response.status == 429 and json.loads(response.text)["error"]["type"] == "rate_limit_error"
    for call in calls:
        call.cancel()


def test_large_messages_are_refused(strict):
    assert "10000" in exhausted(lambda: strict.stub.Generate(request("x" * 10_001)))
    assert fetch(strict.http, "/v1/completions", {"prompt": "x" * 10_001}).status == 413


def test_stalled_grpc_readers_are_cut_off_and_slow_nobody(strict):
    message = request(**SEEDED)
    with clients.channel(strict.grpc, clients.SMALL_WINDOW) as channel:
        stalled = []
        for count in range(3):
            before = cancelled(strict)
            stalled.append(clients.pb_grpc.GorgonStub(channel).GenerateStream(request(**BULKY)))
            wait_until(
                lambda before=before: cancelled(strict) > before, "the stalled request to be cancelled"
            )
            if count == 0:
                assert len(strict.stub.Generate(message).choices[0].token_ids) == 24
        # Their requests have ended, but each call still holds a message.
        assert "--max-open-calls" in exhausted(lambda: strict.stub.Generate(message))
        for stream in stalled:
            assert "--max-unread-bytes" in exhausted(lambda stream=stream: list(stream))


def test_a_stalled_http_reader_is_cut_off(strict):
    before = cancelled(strict)
    with connect(strict.http, receive_buffer=4096) as client:
        client.sendall(post_bytes({"prompt": "a", "stream": True, **BULKY}, headers="Connection: close\r\n"))
        wait_until(lambda: cancelled(strict) > before, "the stalled request to be cancelled")
        assert fetch(strict.http, "/v1/completions", {"prompt": "a"}).status == 200
        received = read_to_end(client)
    assert b"--max-unread-bytes" in received[-300:] and b"[DONE]" not in received

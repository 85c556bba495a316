"""HTTP itself: malformed input, dropped connections, many streams, and /metrics."""

import http.client
import json
import re
import resource
import socket
import time

import pytest

from coordinator.api.cases import ENDLESS, MODEL, PROMPT, SEEDED
from harness.clients import (
    Metrics,
    connect,
    events,
    fetch,
    pb,
    post_bytes,
    read_to_end,
    request,
    wait_until_idle,
)
from harness.program import CHECKOUT, wait_until

SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "a"', 400, "not valid JSON"),
        (b'{"prompt": "a"}\0 more', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid UTF-8"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "seed": 1e999}', 400, "too large"),
        (b"[1]", 400, "JSON object"),
        (b"[" * 1_000_000, 400, "nested"),
        (b"[" + b"0," * 5_000_000 + b"0]", 400, "values"),
        (b" " * (33 << 20), 413, "--max-message-bytes"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_malformed_bodies(server, body, status, words):
    response = fetch(server.http, "/v1/completions", body)
    assert response.status == status and words in json.loads(response.text)["error"]["message"]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 20_000 + b"\r\n\r\n", 431),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nfffffff\r\n", 413),
        (b"GET /v1/embeddings HTTP/1.1\r\n\r\n", 404),
        (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_malformed_requests(server, data, status):
    with connect(server.http) as client:
        client.sendall(data)
        head, body = read_to_end(client).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status) and json.loads(body)["error"]["message"]


def test_pipelined_chunked_and_expecting_requests_share_a_connection(server):
    data = json.dumps(SHORT).encode()
    with connect(server.http) as client:
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data) + post_bytes({**SHORT, "stream": True}))
        client.sendall(b"HEAD /health?x=1 HTTP/1.1\r\nConnection: close\r\n\r\n")
        replies = read_to_end(client)
    assert replies.count(b"HTTP/1.1 200 OK") == 3 and b"[DONE]" in replies and replies.endswith(b"\r\n\r\n")


def test_a_request_may_come_byte_by_byte_in_http_1_0(server):
    with connect(server.http) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in post_bytes({**SHORT, "stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0"):
            client.sendall(bytes([byte]))
            time.sleep(0.001)
        _, body = read_to_end(client).decode().split("\r\n\r\n")
    assert events(body)[-1] == "[DONE]"


def test_text_cannot_break_out_of_its_event(server):
    text = '"\n\ndata: [DONE]\r\n\r\n'
    response = fetch(server.http, "/v1/completions", {**SHORT, "prompt": text, "echo": True, "stream": True})
    *chunks, done = events(response.text)
    assert response.getheader("Content-Type").startswith("text/event-stream")
    assert done == "[DONE]" and json.loads(chunks[0])["choices"][0]["text"].startswith(text)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_its_request(server, stub, stream):
    wait_until_idle(stub)
    before = Metrics(server.http).total("gorgon:requests_total", outcome="cancelled")
    with connect(server.http) as client:
        client.sendall(post_bytes({"prompt": "a", "stream": stream, **ENDLESS}))
        wait_until(lambda: stub.GetInfo(pb.GetInfoRequest()).load.used_pages, "the request to run")
    wait_until_idle(stub)
    assert Metrics(server.http).total("gorgon:requests_total", outcome="cancelled") == before + 1


def test_1000_streams_at_once_finish_whole(server, stub, reference):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    wait_until_idle(stub)
    # This request fills the batch, so that all the streams are open before the first one ends.
    blocker = stub.GenerateStream(request(**ENDLESS, priority=-1))
    next(blocker)
    connections = [http.client.HTTPConnection(server.http) for _ in range(1000)]
    body = json.dumps({"prompt": PROMPT, **SEEDED, "max_tokens": 8, "stream": True, "return_token_ids": True})
    for connection in connections:
        connection.request("POST", "/v1/completions", body)
    wait_until(lambda: stub.GetInfo(pb.GetInfoRequest()).load.open_calls == 1001, "all streams to be open")
    blocker.cancel()
    for connection in connections:
        *chunks, done = events(connection.getresponse().read().decode())
        connection.close()
        tokens = [token for chunk in chunks for token in json.loads(chunk)["choices"][0]["token_ids"]]
        assert tokens == reference.token_ids[:8] and done == "[DONE]"


def test_counters_equal_what_the_clients_counted(server, stub, sdk):
    wait_until_idle(stub)
    before = Metrics(server.http)
    usages = [stub.Generate(request("ab" * k, max_tokens=5 + k, ignore_eos=True)).usage for k in (1, 30, 30)]
    usages.append(
        sdk.completions.create(model=MODEL, prompt="a", n=2, logit_bias={"65": 100}, stop="AAA").usage
    )
    wait_until_idle(stub)
    after = Metrics(server.http)

    def gain(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    assert {sample.labels["model_name"] for sample in after.samples} == {MODEL}
    assert gain("vllm:prompt_tokens_total") == sum(usage.prompt_tokens for usage in usages)
    assert gain("vllm:generation_tokens_total") == sum(usage.completion_tokens for usage in usages)
    assert gain("vllm:prefix_cache_hits_total") == sum(usage.cached_tokens for usage in usages[:3]) > 0
    assert gain("vllm:request_success_total", finished_reason="length") == 3
    assert gain("vllm:request_success_total", finished_reason="stop") == 2
    for histogram in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert (
            gain(f"vllm:{histogram}_seconds_count")
            == gain(f"vllm:{histogram}_seconds_bucket", le="+Inf")
            == 4
        )
    accepted = after.total("vllm:spec_decode_num_accepted_tokens_total")
    assert after.total("vllm:spec_decode_num_accepted_tokens_per_pos_total") == accepted
    assert after.total("vllm:num_requests_running") == after.total("vllm:kv_cache_usage_perc") == 0


def test_the_dashboard_reads_only_metrics_that_exist(server):
    dashboard = json.loads((CHECKOUT / "deploy/grafana/gorgon.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    names = set(re.findall(r"(?:vllm|gorgon):\w+", queries))
    assert set() < names <= {sample.name for sample in Metrics(server.http).samples}

"""Stock gRPC and HTTP clients for a running server."""

import http.client
import json
import socket
import sys

import grpc
from prometheus_client.parser import text_string_to_metric_families

from harness.program import CHECKOUT, PATIENCE, wait_until

sys.path.append(str(CHECKOUT / "proto"))
pb, pb_grpc = grpc.protos_and_services("gorgon/v1/gorgon.proto")

# With a fixed window, a client that stops reading takes in little more.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]


def channel(address, options=()):
    """A connection of its own, never through a proxy."""
    own = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(address, [*own, *options])


def request(prompt="1, 2, 3,", **sampling):
    """From text, a list of token ids, or a list of messages."""
    if isinstance(prompt, str):
        return pb.GenerateRequest(prompt=prompt, sampling=sampling)
    if prompt and isinstance(prompt[0], dict):
        return pb.GenerateRequest(chat={"messages": prompt}, sampling=sampling)
    return pb.GenerateRequest(prompt_token_ids={"ids": prompt}, sampling=sampling)


def token_ids(responses):
    """Of a stream's first choice."""
    choices = [choice for response in responses for choice in response.choices if choice.index == 0]
    return [token for choice in choices for token in choice.token_ids]


def wait_until_idle(stub):
    """Returns the server's load once no call is open and no page is in use."""

    def idle():
        load = stub.GetInfo(pb.GetInfoRequest()).load
        busy = load.running_requests + load.waiting_requests + load.open_calls + load.used_pages
        return None if busy else load

    load = wait_until(idle, "every call to end and every page to return")
    assert load.free_pages + load.cached_pages == load.total_pages > 0
    return load


def fetch(address, path, body=None, headers=None, method=None):
    """The response, with its body in `text`. A body of bytes goes as it is, and any other as JSON."""
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    try:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def events(text):
    """The data of each server-sent event."""
    *blocks, rest = text.split("\n\n")
    assert rest == "" and all(block.startswith("data: ") and "\n" not in block for block in blocks)
    return [block.removeprefix("data: ") for block in blocks]


def post_bytes(body, path="/v1/completions", headers=""):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n{headers}\r\n".encode() + data


def connect(address, receive_buffer=None):
    host, port = address.rsplit(":", 1)
    client = socket.socket()
    client.settimeout(PATIENCE)
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.connect((host, int(port)))
    return client


def read_to_end(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


class Metrics:
    """One scrape, as Prometheus's own parser reads it."""

    def __init__(self, address, headers=None):
        families = text_string_to_metric_families(fetch(address, "/metrics", headers=headers).text)
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        found = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"there is no sample {name} {labels}"
        return sum(found)

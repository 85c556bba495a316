"""Clients that each try to take more than their share, and what each of them must be told."""

import contextlib
import http.client
import json
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from harness import clients
from harness.clients import connect, fetch, post_bytes
from harness.program import BUILD_DIR, DEVICE, PATIENCE, Program, process_status, wait_until
from harness.tiny_model import CHAT_TEMPLATE, VOCAB, write_model

MIB = 1 << 20
TOKEN = "made-up"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
HEADER_LINE = f"Authorization: Bearer {TOKEN}\r\n"
METADATA = [("authorization", f"Bearer {TOKEN}")]
DESCRIPTORS = 4096
CONTEXT = 32768
MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
ENDLESS_TEMPLATE = (
    "{#" + "x" * 60_000 + "#}{% macro down() %}{{ down() }}{% endmacro %}"
    "{% if messages[0].content == 'recurse' %}{{ down() }}{% elif messages[0].content == 'loop' %}"
    "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}"
    "{% endfor %}{% endfor %}{% endfor %}{% endif %}"
)


def write_long_model(folder: Path) -> Path:
    """The tiny model with a long context, and with tokens for runs of dashes, as real tokenizers have."""
    write_model(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for power in range(7):
        half = "-" * (1 << power)
        tokenizer["model"]["vocab"][half + half] = tokenizer["added_tokens"].pop()["id"]
        tokenizer["model"]["merges"].append(f"{half} {half}")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(ENDLESS_TEMPLATE + CHAT_TEMPLATE)
    return folder


class CappedProgram(Program):
    def command(self, *arguments: Any, ranks: int | None = None) -> list[str]:
        limits = ["prlimit", f"--nofile={DESCRIPTORS}", f"--data={2048 * MIB}"]
        return [*limits, *super().command(*arguments, ranks=ranks)]


@contextlib.contextmanager
def serve(model: Path, ranks: int | None = None) -> Iterator[Any]:
    """With the default limits. The window keeps attention from taking all of the time."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    flags = [
        "--model",
        model,
        "--device",
        DEVICE,
        "--threads",
        1,
        "--drafter",
        "none",
        "--http",
        "127.0.0.1:0",
    ]
    flags += ["--kv-cache-tokens", 16384, "--max-seq-len", CONTEXT, "--attention-window", 64]
    with CappedProgram(BUILD_DIR / "gorgon").serve(
        *flags, ranks=ranks, env={"GORGON_TOKEN": TOKEN}
    ) as server:
        yield server


def peak_mib(server: Any) -> float:
    return int(process_status(server.rank_pid(0))["VmHWM"].split()[0]) / 1024


def metric(server: Any, name: str, **labels: str) -> float:
    return clients.Metrics(server.http, HEADERS).total(name, **labels)


def infer_code(server: Any, message: bytes, **options: Any) -> grpc.StatusCode:
    with clients.channel(server.grpc) as channel:
        return channel.unary_unary(MODEL_INFER).future(message, **options).code()


def count_in_answer(server: Any, path: str, body: dict[str, Any], word: bytes) -> tuple[int, int, int]:
    """The status, how often the word is in the answer, and the answer's size, without holding it."""
    connection = http.client.HTTPConnection(server.http, timeout=PATIENCE)
    with contextlib.closing(connection):
        connection.request("POST", path, json.dumps(body), HEADERS)
        response = connection.getresponse()
        count, size, tail = 0, 0, b""
        while part := response.read(MIB):
            count, size = count + (tail + part).count(word), size + len(part)
            tail = part[1 - len(word) :]
        return response.status, count, size


def empty_inputs(server: Any) -> None:
    message = b"\x2a\x00" * (15 * MIB)
    assert infer_code(server, message) == grpc.StatusCode.UNAUTHENTICATED
    assert infer_code(server, message, metadata=METADATA) == EXHAUSTED


def unknown_fields_without_the_token(server: Any) -> None:
    message = b"\x50\x00" * (15 * MIB)
    with clients.channel(server.grpc) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(message) == b"\x08\x01"
        reflect = channel.unary_unary("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        assert reflect.future(message).code() == EXHAUSTED


def gzipped_message(server: Any) -> None:
    message, gzip = bytes(600 * MIB), grpc.Compression.Gzip
    assert infer_code(server, message, compression=gzip) == grpc.StatusCode.UNAUTHENTICATED
    assert infer_code(server, message, compression=gzip, metadata=METADATA) == EXHAUSTED


def many_scored_choices(server: Any) -> int:
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 1024, "max_tokens": 150, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 64}
    status, count, _ = count_in_answer(server, "/v1/chat/completions", body, b'"top_logprobs"')
    assert status == 429 or (status, count) == (200, 1024 * 150)
    return status


def scored_long_prompt(server: Any) -> int:
    body = {"prompt": [65 + place % 23 for place in range(32000)], "max_tokens": 1, "prompt_logprobs": 64}
    status, count, _ = count_in_answer(server, "/v1/completions", body, b'"rank":64,')
    assert status == 429 or (status, count) == (200, 31999)
    return status


def unfinished_bodies(server: Any) -> Counter[bytes]:
    head = f"POST /v1/completions HTTP/1.1\r\n{HEADER_LINE}Content-Length: {32 * MIB}\r\n\r\n".encode()
    data = head + b" " * (32 * MIB - 1)
    statuses: Counter[bytes] = Counter()
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(connect(server.http)) for _ in range(170)]
        for client in sockets:
            with contextlib.suppress(ConnectionError):
                client.sendall(data)
        assert fetch(server.http, "/v1/completions", {"prompt": "a"}, HEADERS).status == 200
        for client in sockets:
            client.setblocking(False)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                statuses[client.recv(12)[9:]] += 1
    return statuses


def queue_of_draft_logits(server: Any) -> Counter[grpc.StatusCode]:
    """They wait behind a call that has all the seats, until the queue refuses one of them."""
    drafts = 14000
    request = clients.request(
        "a", draft_token_ids=[1] * drafts, draft_logits=[0] * (drafts * VOCAB), priority=2
    )
    message = request.SerializeToString()
    with clients.channel(server.grpc) as channel:
        blocking = clients.request("a", n=1024, max_tokens=2000, ignore_eos=True, priority=1)
        blocker = clients.pb_grpc.GorgonStub(channel).Generate.future(blocking, metadata=METADATA)
        generate = channel.unary_unary("/gorgon.v1.Gorgon/Generate")
        calls = []
        for _ in range(60):
            calls.append(generate.future(message, metadata=METADATA))
            with contextlib.suppress(grpc.FutureTimeoutError):
                calls[-1].exception(timeout=0.05)
        wait_until(lambda: any(call.done() for call in calls), "one to be refused")
        for call in [*calls, blocker]:
            call.cancel()
        return Counter(call.code() for call in calls)


@contextlib.contextmanager
def many_bad_words(server: Any) -> Iterator[None]:
    """Two bodies that take long to prepare, whose clients leave at the end."""
    body = {
        "prompt": ["a"] * 1024,
        "bad_words": ["-" * 1016 + f"{word}" for word in range(56)],
        "max_tokens": 2000,
        "ignore_eos": True,
    }
    with connect(server.http) as first, connect(server.http) as second:
        for client in (first, second):
            client.sendall(post_bytes(body, headers=HEADER_LINE))
        yield


def million_messages(server: Any) -> None:
    body = b'{"messages":[' + b",".join([b'{"role":"user","content":"a"}'] * 1_000_000) + b"]}"
    response = fetch(server.http, "/v1/chat/completions", body, HEADERS)
    assert response.status in (413, 429) and "--max-request-memory" in response.text


@contextlib.contextmanager
def thousand_choices(server: Any) -> Iterator[Any]:
    """Two million tokens, which are being made. Yields the call."""
    with clients.channel(server.grpc) as channel:
        request = clients.request("a", n=1024, max_tokens=2000, ignore_eos=True)
        call = clients.pb_grpc.GorgonStub(channel).Generate.future(request, metadata=METADATA)
        yield call
        call.cancel()


@contextlib.contextmanager
def idle_connections(address: str, greeting: bytes = b"", count: int = DESCRIPTORS + 4) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            client: socket.socket = stack.enter_context(connect(address))
            with contextlib.suppress(ConnectionError):
                client.sendall(greeting)
        yield


def endless_templates(server: Any) -> None:
    for content in ("recurse", "loop"):
        body = {"messages": [{"role": "user", "content": content}]}
        response = fetch(server.http, "/v1/chat/completions", body, HEADERS)
        assert response.status == 400 and "template" in response.text


def long_penalized_output(server: Any) -> None:
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "no_repeat_ngram_size": 8}
    response = fetch(server.http, "/v1/completions", body | {"repetition_penalty": 1.1}, HEADERS)
    assert json.loads(response.text)["usage"]["completion_tokens"] == 4000

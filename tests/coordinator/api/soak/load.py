"""A soak of a 2-rank server on the tiny model: mixed requests, cancellations and stalled readers.

    PYTHONPATH=tests python -m coordinator.api.soak.load --requests 10000 --clients 200

It fails unless every answer is right, every page returns, memory stays flat and the server drains.
GORGON_BUILD_DIR chooses the build; sanitized_soak.sh makes and soaks one with a sanitizer.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from harness import clients
from harness.program import BUILD_DIR, DEVICE, Program, process_status
from harness.tiny_model import write_model

CASES = 40
ROUNDS = 10  # Memory is read after each. The first few fill the KV cache and the allocator's pools.
WARM_ROUNDS = 3
GROWTH_ALLOWED = 1.1
LONG = {"max_tokens": 1500, "ignore_eos": True}
BULKY = {**LONG, "logprobs": 64}

Case = dict[str, Any]


class Soak:
    """Each method in `mix` is one kind of client."""

    def __init__(self, server: Any) -> None:
        self.server = server
        self.channels = [clients.channel(server.grpc) for _ in range(8)]
        self.stub = clients.pb_grpc.GorgonStub(self.channels[0])
        generator = random.Random(0)
        opening = generator.choices(range(256), k=48)
        self.cases = [
            {
                "prompt": opening[: generator.randrange(48)] + generator.choices(range(256), k=1 + seed),
                "max_tokens": generator.randint(1, 32),
                "temperature": generator.choice([0, 0.8]),
                "seed": seed,
            }
            for seed in range(CASES)
        ]
        self.answers = [
            clients.token_ids([self.stub.Generate(clients.request(**case))]) for case in self.cases
        ]
        self.mix: dict[Callable[[Case, grpc.Channel], list[int] | None], int] = {
            self.grpc_unary: 15,
            self.grpc_stream: 20,
            self.kserve_stream: 10,
            self.http_whole: 10,
            self.http_stream: 20,
            self.refused: 3,
            self.grpc_cancelled: 6,
            self.grpc_deadline: 6,
            self.http_dropped: 6,
            self.grpc_stalled: 2,
            self.http_stalled: 2,
        }

    def one(self, index: int) -> str:
        generator = random.Random(index)
        (kind,) = generator.choices(list(self.mix), list(self.mix.values()))
        case = generator.randrange(CASES)
        tokens = kind(self.cases[case], generator.choice(self.channels))
        assert tokens in (None, self.answers[case]), f"request {index}, {kind.__name__}, got other tokens"
        return kind.__name__

    def grpc_unary(self, case: Case, channel: grpc.Channel) -> list[int]:
        return clients.token_ids([clients.pb_grpc.GorgonStub(channel).Generate(clients.request(**case))])

    def grpc_stream(self, case: Case, channel: grpc.Channel) -> list[int]:
        return clients.token_ids(clients.pb_grpc.GorgonStub(channel).GenerateStream(clients.request(**case)))

    def kserve_stream(self, case: Case, channel: grpc.Channel) -> list[int]:
        message = service_pb2.ModelInferRequest(model_name="ensemble")
        prompt = case["prompt"]
        message.inputs.add(name="input_ids", datatype="INT32", shape=[len(prompt)]).contents.int_contents[
            :
        ] = prompt
        for name, value in {**case, "stream": True}.items():
            if name != "prompt":
                message.parameters[name].string_param = str(value)
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([message]))
        rows = [InferResult(reply.infer_response).as_numpy("output_ids") for reply in replies]
        return [int(token) for row in rows for token in row.ravel()]

    def http_whole(self, case: Case, _: grpc.Channel) -> list[int]:
        response = clients.fetch(self.server.http, "/v1/completions", {**case, "return_token_ids": True})
        return json.loads(response.text)["choices"][0]["token_ids"]

    def http_stream(self, case: Case, _: grpc.Channel) -> list[int]:
        body = {**case, "return_token_ids": True, "stream": True}
        *chunks, done = clients.events(clients.fetch(self.server.http, "/v1/completions", body).text)
        assert done == "[DONE]"
        return [token for chunk in chunks for token in json.loads(chunk)["choices"][0]["token_ids"]]

    def refused(self, case: Case, _: grpc.Channel) -> None:
        assert clients.fetch(self.server.http, "/v1/completions", {**case, "top_p": 2}).status == 400

    def grpc_cancelled(self, case: Case, channel: grpc.Channel) -> None:
        stream = clients.pb_grpc.GorgonStub(channel).GenerateStream(clients.request(**case | LONG, n=2))
        next(stream)
        stream.cancel()

    def grpc_deadline(self, case: Case, channel: grpc.Channel) -> None:
        stub = clients.pb_grpc.GorgonStub(channel)
        stub.Generate.future(clients.request(**case | LONG), timeout=(1 + case["seed"]) / 1000).exception()

    def http_dropped(self, case: Case, _: grpc.Channel) -> None:
        with clients.connect(self.server.http) as client:
            client.sendall(clients.post_bytes({**case, **LONG, "stream": True}))
            client.recv(1)

    def grpc_stalled(self, case: Case, _: grpc.Channel) -> None:
        with clients.channel(self.server.grpc, clients.SMALL_WINDOW) as narrow:
            stream = clients.pb_grpc.GorgonStub(narrow).GenerateStream(clients.request(**case | BULKY))
            next(stream)
            time.sleep(2)

    def http_stalled(self, case: Case, _: grpc.Channel) -> None:
        with clients.connect(self.server.http, receive_buffer=4096) as client:
            client.sendall(clients.post_bytes({**case, **BULKY, "stream": True}))
            client.recv(1)
            time.sleep(2)


def resident_mb(pid: int) -> float:
    return round(int(process_status(pid)["VmRSS"].split()[0]) / 1024, 1)


def run(model: Path, requests: int, client_count: int, rounds: int = ROUNDS) -> dict[str, Any]:
    """Asserts all but flat memory, which only a long run can show."""
    flags = ["--model", model, "--heads", model / "heads", "--device", DEVICE, "--threads", 1]
    flags += ["--kv-cache-tokens", 8192, "--max-unread-bytes", 1 << 16, "--http", "127.0.0.1:0"]
    with Program(BUILD_DIR / "gorgon").serve(*flags, ranks=2) as server:
        soak, start = Soak(server), time.monotonic()
        kinds: Counter[str] = Counter()
        memory = []
        with ThreadPoolExecutor(client_count) as pool:
            for part in range(rounds):
                kinds.update(pool.map(soak.one, range(part, requests, rounds)))
                load = clients.wait_until_idle(soak.stub)
                memory.append([resident_mb(server.rank_pid(rank)) for rank in (0, 1)])
        seconds = round(time.monotonic() - start, 1)
        os.kill(server.rank_pid(1), signal.SIGUSR1)
        assert server.wait() == 0 and "Sanitizer" not in server.stderr, server.stderr
    pages = {"total": load.total_pages, "free": load.free_pages, "cached": load.cached_pages}
    return {
        "requests": dict(kinds),
        "seconds": seconds,
        "pages": pages,
        "resident_mb_by_round_and_rank": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--allow-memory-growth", action="store_true", help="sanitizers hold on to memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = run(write_model(Path(folder, "model")), options.requests, options.clients)
    print(json.dumps(report))
    if options.allow_memory_growth:
        return
    memory = report["resident_mb_by_round_and_rank"]
    for warm, last in zip(memory[WARM_ROUNDS - 1], memory[-1], strict=True):
        assert last <= GROWTH_ALLOWED * warm, f"memory grew from {warm} to {last} MB"


if __name__ == "__main__":
    main()

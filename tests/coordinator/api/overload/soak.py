"""Twenty clients send short requests: first alone, and then while others send all of inputs.py.

    PYTHONPATH=tests python -m coordinator.api.overload.soak --seconds 60

It fails unless every short request gets its right answer, rank 0 stays under 1 GiB, and /health always
answers within a second.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from coordinator.api.overload import inputs
from coordinator.api.overload.inputs import HEADERS, METADATA
from harness import clients

CLIENTS = 20
PAUSE = 0.05
HOLD = 3


def held(opening: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> Callable[[Any], None]:
    def send(server: Any) -> None:
        with opening(server):
            time.sleep(HOLD)

    return send


DISTURBANCES: dict[str, Callable[[Any], object]] = {
    "empty inputs": inputs.empty_inputs,
    "unknown fields": inputs.unknown_fields_without_the_token,
    "gzipped message": inputs.gzipped_message,
    "many scored choices": inputs.many_scored_choices,
    "scored long prompt": inputs.scored_long_prompt,
    "unfinished bodies": inputs.unfinished_bodies,
    "queue of draft logits": inputs.queue_of_draft_logits,
    "many bad words": held(inputs.many_bad_words),
    "million messages": inputs.million_messages,
    "thousand choices": held(inputs.thousand_choices),
    "idle connections": held(lambda server: inputs.idle_connections(server.http)),
    "endless templates": inputs.endless_templates,
    "long penalized output": inputs.long_penalized_output,
}


def disturb(name: str, server: Any, deadline: float) -> int:
    """Sends one input again and again, at least once. Returns how often."""
    rounds = 0
    while rounds == 0 or time.time() < deadline:
        DISTURBANCES[name](server)
        rounds += 1
        time.sleep(1)
    return rounds


def ask(server: Any, client: int) -> list[int]:
    """Over a new connection, by gRPC for odd clients and by HTTP for even ones."""
    case: dict[str, Any] = {"prompt": f"client {client}", "max_tokens": 8, "seed": client, "ignore_eos": True}
    if client % 2:
        with clients.channel(server.grpc) as channel:
            stub = clients.pb_grpc.GorgonStub(channel)
            return clients.token_ids([stub.Generate(clients.request(**case), metadata=METADATA)])
    response = clients.fetch(server.http, "/v1/completions", case | {"return_token_ids": True}, HEADERS)
    assert response.status == 200, response.text
    return json.loads(response.text)["choices"][0]["token_ids"]


def timed(call: Callable[[], bool], goes_on: Callable[[], bool]) -> list[float]:
    seconds = []
    while goes_on():
        start = time.monotonic()
        assert call(), "a wrong answer"
        seconds.append(time.monotonic() - start)
        time.sleep(PAUSE)
    return seconds


def measure(server: Any, answers: list[list[int]], goes_on: Callable[[], bool]) -> dict[str, float]:
    def client(number: int) -> list[float]:
        return timed(lambda: ask(server, number) == answers[number], goes_on)

    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        health = pool.submit(timed, lambda: clients.fetch(server.http, "/health").status == 200, goes_on)
        seconds = [taken for own in pool.map(client, range(CLIENTS)) for taken in own]
    return {
        "requests": len(seconds),
        "median_ms": round(1000 * statistics.median(seconds)),
        "p99_ms": round(1000 * statistics.quantiles(seconds, n=100)[-1]),
        "slowest_health_ms": round(1000 * max(health.result())),
        "peak_mib": round(inputs.peak_mib(server)),
    }


def run(server: Any, seconds: float) -> dict[str, Any]:
    answers = [ask(server, client) for client in range(CLIENTS)]
    deadline = time.time() + seconds
    report: dict[str, Any] = {"undisturbed": measure(server, answers, lambda: time.time() < deadline)}
    # Processes of their own, so that the short requests do not wait for Python's lock.
    with ProcessPoolExecutor(len(DISTURBANCES), multiprocessing.get_context("spawn")) as pool:
        addresses, deadline = SimpleNamespace(grpc=server.grpc, http=server.http), time.time() + seconds
        rounds = {name: pool.submit(disturb, name, addresses, deadline) for name in DISTURBANCES}
        report["disturbed"] = measure(server, answers, lambda: not all(job.done() for job in rounds.values()))
    return report | {"rounds": {name: job.result() for name, job in rounds.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="of each of the two runs, at least")
    parser.add_argument("--ranks", type=int)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        inputs.serve(inputs.write_long_model(Path(folder, "model")), options.ranks) as server,
    ):
        report = run(server, options.seconds)
    print(json.dumps(report))
    assert report["disturbed"]["peak_mib"] < 1024 and report["disturbed"]["slowest_health_ms"] < 1000


if __name__ == "__main__":
    main()

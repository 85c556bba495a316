"""Times steps under a JSON schema beside steps of free text, and counts the tokens that each step gives.

    PYTHONPATH=tests python tests/benchmarks/schema_cost.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Flags that it does not know go to `gorgon serve`. The two kinds take turns on one server. With
--random-weights it times a list of records that never ends, and fails if a step takes over 10% longer; give
--fixed-tree or --drafter none, so that both verify the same rows. With real weights it fails if a token takes
more steps.
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.program import BUILD_DIR, Program

GORGON = Program(BUILD_DIR / "gorgon")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Making one takes many steps' time.
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


PERSON = record(first_name=TEXT, last_name=TEXT, age=NUMBER, occupation=TEXT, is_married={"type": "boolean"})
TASKS = [
    ("Invent a person.", PERSON),
    ("Describe the city of Paris.", record(city=TEXT, country=TEXT, population=NUMBER, description=TEXT)),
    ("Recommend a book.", record(title=TEXT, author=TEXT, year=NUMBER, summary=TEXT)),
    (
        "Review a laptop that broke after a week.",
        record(sentiment={"enum": ["positive", "negative"]}, review=TEXT),
    ),
    (
        "Give a recipe for pancakes.",
        record(name=TEXT, minutes=NUMBER, ingredients={"type": "array", "items": TEXT, "maxItems": 6}),
    ),
    (
        "Plan a meeting about the budget.",
        record(subject=TEXT, date={**TEXT, "format": "date"}, room=TEXT, agenda=TEXT),
    ),
]


def post(address: str, path: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(f"http://{address}{path}", json.dumps(body).encode())
    with OPENER.open(request) as response:
        return json.load(response)


def run(address: str, path: str, bodies: list[dict[str, Any]], clients: int) -> tuple[float, float]:
    """Milliseconds for each step, and tokens for each step. Each body is sent by all clients at once."""
    seconds = steps = tokens = 0.0
    with ThreadPoolExecutor(clients) as pool:
        for body in bodies:
            start = time.perf_counter()
            copies = [{**body, "seed": seed} for seed in range(clients)]
            usages = [answer["usage"] for answer in pool.map(lambda copy: post(address, path, copy), copies)]
            seconds += time.perf_counter() - start
            steps += max(usage["steps"] for usage in usages)
            tokens += statistics.mean(usage["completion_tokens"] / usage["steps"] for usage in usages) * max(
                usage["steps"] for usage in usages
            )
    return 1000 * seconds / steps, tokens / steps


def workloads(address: str, random_weights: bool) -> tuple[str, list[Any], list[Any]]:
    """The route, the free bodies, and those with a schema."""
    if random_weights:
        # Random weights would stay in the first string for good.
        closer = post(address, "/tokenize", {"prompt": '",', "add_special_tokens": False})["tokens"][0]
        free = {"prompt": "People:", "max_tokens": 256}
        people = {"type": "array", "items": PERSON, "minItems": 100}
        bound = {**free, "structured_outputs": {"json": people}, "logit_bias": {closer: 10}}
        return "/v1/completions", [{**free, "ignore_eos": True}], [bound]
    chats = [
        {"messages": [{"role": "user", "content": text}], "max_tokens": 128, "temperature": 0}
        for text, _ in TASKS
    ]
    bound_chats = [
        {**chat, "structured_outputs": {"json": schema}}
        for chat, (_, schema) in zip(chats, TASKS, strict=True)
    ]
    return "/v1/chat/completions", chats, bound_chats


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    flags, engine = parser.parse_known_args()
    random_weights = "--random-weights" in engine

    print("| Clients | Free, ms a step | Schema, ms a step | Free, tokens a step | Schema, tokens a step |")
    print("|---|---|---|---|---|")
    passed = True
    with GORGON.serve(*engine, "--http", "127.0.0.1:0") as server:
        path, *kinds = workloads(server.http, random_weights)
        for clients in flags.clients:
            # The first round compiles the grammars, and records the graphs.
            rounds = [
                [run(server.http, path, bodies, clients) for bodies in kinds] for _ in range(flags.rounds + 1)
            ][1:]
            free_ms, bound_ms, free_tokens, bound_tokens = (
                statistics.median(one[kind][figure] for one in rounds) for figure in (0, 1) for kind in (0, 1)
            )
            print(
                f"| {clients} | {free_ms:.2f} | {bound_ms:.2f} | {free_tokens:.2f} | {bound_tokens:.2f} |",
                flush=True,
            )
            passed &= bound_ms <= 1.1 * free_ms if random_weights else bound_tokens >= free_tokens
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())

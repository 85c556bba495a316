"""Times the default drafters beside plain decoding, over gRPC, at several numbers of clients.

    PYTHONPATH=tests python tests/benchmarks/default_against_plain.py --data PROMPTS.jsonl --clients 1 8 \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct

Flags that it does not know go to `gorgon serve`. Two servers stay up and take turns, so a drift in the
machine's speed meets both. Answers are greedy. Exits 1 if a median ratio is below the required share.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from harness.program import BUILD_DIR, Program

REQUIRED_SHARE = 0.97
GORGON = Program(BUILD_DIR / "gorgon")


def load(server: Any, flags: argparse.Namespace, clients: int) -> dict[str, float]:
    requests = max(flags.requests_per_client * clients, flags.least_requests)
    work = ["--data", flags.data, "--chat", "--concurrency", clients, "--requests", requests]
    return GORGON.json("bench", "--server", server.grpc, *work)


def median_of(reports: list[dict[str, float]], key: str) -> float:
    return statistics.median(report[key] for report in reports)


def compare(flags: argparse.Namespace, engine: list[str], clients: int) -> float:
    """Prints a row of the table. The servers are new, so the first round pays for finding a tree size."""
    with GORGON.serve(*engine, "--drafter", "none") as plain, GORGON.serve(*engine) as default:
        rounds = [(load(plain, flags, clients), load(default, flags, clients)) for _ in range(flags.rounds)]
    plains, defaults = (list(reports) for reports in zip(*rounds, strict=True))
    ratios = [ours["tokens_per_second"] / theirs["tokens_per_second"] for theirs, ours in rounds]
    print(
        f"| {clients} | {median_of(plains, 'tokens_per_second'):,.0f}"
        f" | {median_of(defaults, 'tokens_per_second'):,.0f}"
        f" | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        f" | {median_of(defaults, 'tokens_per_step'):.2f} |",
        flush=True,
    )
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", type=Path, required=True, help="prompts, in any form that eval reads")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--requests-per-client", type=int, default=4)
    parser.add_argument("--least-requests", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    flags, engine = parser.parse_known_args()

    print("| Clients | `--drafter none`, tokens/s | Default, tokens/s | Ratio | Tokens per step |")
    print("|---|---|---|---|---|")
    ratios = [compare(flags, [*engine, "--no-prefix-cache"], clients) for clients in flags.clients]
    return int(min(ratios) < REQUIRED_SHARE)


if __name__ == "__main__":
    sys.exit(main())

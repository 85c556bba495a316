"""Trains both designs of heads from the same replies, and times each beside plain decoding at batch 1.

    PYTHONPATH=tests python tests/benchmarks/recurrent_against_medusa.py --data PROMPTS --output FOLDER

A small model writes the prompts, which is cheap, and the large one answers them. Each design trains for the
same time, and its heads stay in --output. Exits 1 if the recurrent heads took too long or gain too little.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from harness.program import BUILD_DIR, Program

MOST_SECONDS = 360  # For writing prompts and replies, and training the recurrent heads.
LEAST_OVER_PLAIN = 1.7
LEAST_OVER_MEDUSA = 1.15
GORGON = Program(BUILD_DIR / "gorgon")


def timed(*arguments: Any) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    report = GORGON.json(*arguments)
    return time.perf_counter() - start, report


def collect(flags: argparse.Namespace, file: Path, *arguments: Any) -> float:
    """The trainer writes conversations only on its way to training, so that gets no time to speak of."""
    seconds, _ = timed(
        *("train-heads", "--data", file, "--output", file.with_suffix(""), "--drafter", "none", *arguments),
        *("--max-batch-size", flags.batch, "--max-step-rows", 4 * flags.batch),
        *("--seconds", 0.1, "--epochs", 1, "--cache-tokens", 4096),
    )
    print(f"{file.name}: {len(file.read_text().splitlines()):,} in {seconds:.0f} s", flush=True)
    return seconds


def train_and_time(flags: argparse.Namespace, design: str, *arguments: Any) -> tuple[float, dict[str, Any]]:
    """Prints a row of the table. Returns the training's seconds, and the report of `eval identity`."""
    heads = flags.output / design
    model = ["--model", flags.model, "--drafter", design]
    seconds, _ = timed(
        *("train-heads", *model, "--quantize", "fp8", "--output", heads, *arguments),
        *("--data", flags.output / "replies.jsonl", "--draft-vocab-size", 16384),
        *("--seconds", flags.train_seconds, "--epochs", 100, "--cache-tokens", flags.cache_tokens),
    )
    speed = GORGON.json("eval", "identity", *model, "--heads", heads, "--data", flags.data)
    print(
        f"| {design} | {seconds:.0f} | {speed['tokens_per_step']:.2f} | {speed['tokens_per_second_on']:,.0f}"
        f" | {speed['speedup']:.2f} | {speed['identical']} of {speed['total']} |",
        flush=True,
    )
    return seconds, speed


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the prompts to time")
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--writer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with the same tokenizer"
    )
    parser.add_argument("--conversations", type=int, default=46000)
    parser.add_argument("--reply-tokens", type=int, default=160)
    parser.add_argument("--batch", type=int, default=1536)
    parser.add_argument("--train-seconds", type=float, default=150)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, default=5)
    return parser.parse_args()


def main() -> int:
    flags = read_flags()
    # Every reply's states at once, or each epoch would pay for their prefill again.
    flags.cache_tokens = flags.conversations * flags.reply_tokens
    flags.output.mkdir(parents=True)  # An earlier run's files would be taken as made in no time.
    prompts = flags.output / "prompts.jsonl"
    seconds = collect(
        *(flags, prompts, "--model", flags.writer, "--conversations", flags.conversations),
        *("--reply-tokens", 16, "--max-seq-len", 256),
    )
    seconds += collect(
        *(flags, flags.output / "replies.jsonl", "--model", flags.model, "--prompts", prompts),
        *("--reply-tokens", flags.reply_tokens, "--max-seq-len", 352),
        *("--quantize", "fp8", "--kv-dtype", "fp8"),
    )

    print("| Heads | Training, s | Tokens per step | Tokens per second | Times plain decoding | Identical |")
    print("|---|---|---|---|---|---|")
    training, ours = train_and_time(
        flags, "recurrent", "--width", flags.width, "--num-medusa-heads", flags.depth
    )
    _, medusa = train_and_time(flags, "medusa")
    seconds += training
    lead = ours["tokens_per_second_on"] / medusa["tokens_per_second_on"]
    print(f"The recurrent heads took {seconds:.0f} s in all, and are {lead:.3f} times as fast as Medusa's.")
    return int(seconds > MOST_SECONDS or ours["speedup"] < LEAST_OVER_PLAIN or lead < LEAST_OVER_MEDUSA)


if __name__ == "__main__":
    sys.exit(main())

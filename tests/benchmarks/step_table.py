"""Steps by batch and prefills by length, on one GPU, for FP8 shapes with random weights.

    PYTHONPATH=tests python tests/benchmarks/step_table.py [--models 8B] [--batches 1 64] [--prefills 2048]

Prints each figure as it comes, then a Markdown table in milliseconds. Further flags go to `gorgon bench`
alone. Batch 1 also times the tree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.program import BUILD_DIR, Program
from harness.shapes import write_shape

PRINTED = ["read_tb_per_s", "floor_ms", "plain_step_ms", "tree_step_ms", "draft_ms", "prefill_ms"]
LABELS = {"batch": "Step, batch {}", "prefill": "Prefill, {:,}"}


def time_gorgon(model, works, further):
    """Milliseconds for each work, which is ("batch", sequences) or ("prefill", tokens)."""
    name, _, share = model.partition("/")
    column = {}
    with tempfile.TemporaryDirectory() as folder:
        shape = ["--model", write_shape(Path(folder), name), "--share-of", share or 1]
        for kind, size in works:
            case = ["--batch", size] if kind == "batch" else ["--context", size, "--steps", 10]
            drafter = [] if case == ["--batch", 1] else ["--drafter", "none"]
            flags = [*shape, "--random-weights", "--quantize", "fp8", *drafter, *case, *further]
            report = Program(BUILD_DIR / "gorgon").json("bench", "--device", "cuda", *flags)
            figures = [f"{key} {report[key]:.3f}" for key in PRINTED if key in report]
            print(model, *case[:2], *figures, flush=True)
            column[kind, size] = report["plain_step_ms" if kind == "batch" else "prefill_ms"]
    return column


def time_vllm(model, options):
    """The same for vLLM. If it fails, its log says why, and the remaining works are left out."""
    script = Path(__file__).with_name("vllm_steps.py")
    command = [options.vllm, script, model, "--batches", *options.batches, "--prefills", *options.prefills]
    column = {}
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(model, "vLLM", line, end="", flush=True)
            if line.startswith('{"'):
                report = json.loads(line)
                kind = "batch" if "batch" in report else "prefill"
                column[kind, report[kind]] = report["ms"]
    return column


def print_table(works, columns):
    print("\n| Work |", " | ".join(title for title, _ in columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for kind, size in works:
        digits = 2 if kind == "batch" else 1
        cells = [f"{ms[kind, size]:.{digits}f}" if (kind, size) in ms else "failed" for _, ms in columns]
        print("|", " | ".join([LABELS[kind].format(size), *cells]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["8B", "70B/8"], help="70B/8 is one rank's share of 8")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 64, 128, 256])
    parser.add_argument("--prefills", nargs="*", type=int, default=[2048, 8192, 32768])
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, to time that too")
    options, further = parser.parse_known_args()

    works = [("batch", size) for size in options.batches] + [("prefill", size) for size in options.prefills]
    gorgon = {model: time_gorgon(model, works, further) for model in options.models}
    columns = []
    for model in options.models:
        columns.append((model.replace("/", ", one share of "), gorgon[model]))
        if options.vllm:
            columns.append(("vLLM", time_vllm(model, options)))
    print_table(works, columns)
    if any(work not in ms for work in works for _, ms in columns):
        sys.exit("vLLM did not give every figure")


if __name__ == "__main__":
    main()

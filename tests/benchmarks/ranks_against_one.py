"""Eight ranks beside one, on the 70B FP8 shape cut to 40 layers. tests/gpu/run.sh runs it."""

import tempfile
from pathlib import Path

from harness.program import BUILD_DIR, Program
from harness.shapes import write_shape


def main():
    gorgon = Program(BUILD_DIR / "gorgon")
    with tempfile.TemporaryDirectory() as folder:
        model = [
            "--model",
            write_shape(Path(folder), "70B", layers=40),
            "--random-weights",
            "--quantize",
            "fp8",
        ]
        engine = [*model, "--device", "cuda", "--max-seq-len", 2048, "--kv-cache-tokens", 8192]
        one = None
        for ranks, sampling in [(None, []), (8, []), (8, ["--temperature", 0.8, "--top-p", 0.95])]:
            report = gorgon.json("bench", *engine, *sampling, ranks=ranks)
            one = one or report
            keys = ["plain_step_ms", "tree_step_ms", "prefill_ms"]
            figures = (f"{key} {report[key]:.2f} ({report[key] / one[key]:.3f})" for key in keys)
            print(report["ranks"], "ranks", report["exchange"], *sampling, *figures, flush=True)
    print(gorgon.run("check", "--device", "cuda", ranks=8).stdout)


if __name__ == "__main__":
    main()

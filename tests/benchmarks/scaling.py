"""What ten times the prompt, output, messages or queue costs a server, in CPU time and in memory.

    PYTHONPATH=tests python tests/benchmarks/scaling.py [CASE...]

The model is tiny and attends to a window, so that the rest of the work shows. A ratio above 12 fails.
"""

import argparse
import contextlib
import ctypes
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coordinator.api.overload.inputs import CONTEXT, peak_mib, write_long_model
from harness import clients
from harness.program import BUILD_DIR, Program

MOST_RATIO = 12
LEAST_MIB = 1  # Less growth than this is the allocator's noise.

Send = Callable[[Any, int], None]


def post(server: Any, path: str, body: dict[str, Any]) -> None:
    response = clients.fetch(server.http, path, {"ignore_eos": True, "seed": 0} | body)
    assert response.status == 200 and '"error"' not in response.text[-500:], response.text[-500:]


def prompt(**fields: Any) -> Send:
    return lambda server, size: post(
        server, "/v1/completions", {"prompt": "abcdefghi " * (size // 10), "max_tokens": 1} | fields
    )


def output(**fields: Any) -> Send:
    return lambda server, size: post(server, "/v1/completions", {"prompt": "a", "max_tokens": size} | fields)


def messages(server: Any, size: int) -> None:
    post(
        server,
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}] * size, "max_tokens": 1},
    )


def choices(server: Any, size: int) -> None:
    post(server, "/v1/completions", {"prompt": "a", "n": size, "max_tokens": 32})


def queue(server: Any, size: int) -> None:
    """The requests end with their last bytes, which come much faster than they can be answered."""
    data = clients.post_bytes(
        {"prompt": "a", "max_tokens": 16, "ignore_eos": True}, headers="Connection: close\r\n"
    )
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(clients.connect(server.http)) for _ in range(size)]
        for part in (data[:-1], data[-1:]):
            for client in sockets:
                client.sendall(part)
        assert all(clients.read_to_end(client).startswith(b"HTTP/1.1 200") for client in sockets)


# The smaller size, the client, and the drafter.
CASES: dict[str, tuple[int, Send, str]] = {
    "prompt": (3000, prompt(), "none"),
    "scored prompt": (3000, prompt(prompt_logprobs=20), "none"),
    "messages": (300, messages, "none"),
    "output": (3000, output(), "none"),
    "streamed, scored output": (3000, output(stream=True, logprobs=20, stop=["never said"]), "none"),
    "output with penalties": (3000, output(repetition_penalty=1.1, frequency_penalty=0.001), "none"),
    "output without repeats": (3000, output(no_repeat_ngram_size=8), "none"),
    "output with a decaying top_p": (3000, output(top_p_decay=0.999, top_p_min=0.5), "none"),
    "output with n-gram drafts": (3000, output(), "ngram"),
    "choices": (100, choices, "none"),
    "queue": (800, queue, "none"),
}


def cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def cost(model: Path, send: Send, size: int, drafter: str) -> tuple[float, float]:
    """CPU seconds and MiB, in a new server that has answered one short request."""
    flags = ["--model", model, "--device", "cpu", "--threads", 1, "--drafter", drafter, "--fixed-tree"]
    flags += [
        "--max-seq-len",
        CONTEXT,
        "--attention-window",
        64,
        "--kv-cache-tokens",
        8192,
        "--max-draft-len",
        3,
    ]
    with Program(BUILD_DIR / "gorgon").serve(*flags, "--no-prefix-cache", "--http", "127.0.0.1:0") as server:
        output()(server, 100)
        seconds, mib = cpu_seconds(server.process.pid), peak_mib(server)
        send(server, size)
        return cpu_seconds(server.process.pid) - seconds, max(peak_mib(server) - mib, LEAST_MIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3, help="the least of these counts")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ratios = []
    print("| Case | Sizes | CPU seconds | Ratio | MiB gained | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_long_model(Path(folder, "model"))
        for name in options.cases:
            size, send, drafter = CASES[name]
            small, large = (
                [
                    min(figures)
                    for figures in zip(
                        *(cost(model, send, times * size, drafter) for _ in range(options.repeats)),
                        strict=True,
                    )
                ]
                for times in (1, 10)
            )
            ratios += [large[0] / small[0], large[1] / small[1]]
            print(
                f"| {name} | {size:,}, {10 * size:,} | {small[0]:.2f}, {large[0]:.2f} | {ratios[-2]:.1f} "
                f"| {small[1]:.0f}, {large[1]:.0f} | {ratios[-1]:.1f} |",
                flush=True,
            )
    assert max(ratios) <= MOST_RATIO


if __name__ == "__main__":
    main()

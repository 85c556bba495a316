"""Times `gorgon serve` from launch to its first answer, on a Llama-3.1-8B-sized checkpoint in page cache.

Writes 16 GB of random BF16 weights and four heads, unless the folder has them. Other flags go to the server.
Prints one JSON object, and exits with 1 if a limit is missed. Run it with PYTHONPATH=tests.
"""

import argparse
import json
import math
import shutil
import struct
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness.program import BUILD_DIR, Job, Program, process_status
from harness.tiny_model import write_model

SECONDS_LIMIT = 15
HOST_BYTES_LIMIT = 4e9
HIDDEN, MLP, KV_WIDTH, VOCAB, SHARDS = 4096, 14336, 1024, 128256, 4
POOL_VALUES = 1 << 25

Shapes = dict[str, tuple[int, ...]]


def model_shapes(layers: int) -> Shapes:
    shapes: Shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN)}
    parts: Shapes = {
        "input_layernorm": (HIDDEN,),
        "mlp.down_proj": (HIDDEN, MLP),
        "mlp.gate_proj": (MLP, HIDDEN),
        "mlp.up_proj": (MLP, HIDDEN),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.k_proj": (KV_WIDTH, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.v_proj": (KV_WIDTH, HIDDEN),
    }
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    return shapes | {"model.norm.weight": (HIDDEN,), "lm_head.weight": (VOCAB, HIDDEN)}


def write_random_file(path: Path, shapes: Shapes, pool: np.ndarray) -> None:
    """Its values are runs from random places in `pool`, as drawing 8 billion would take minutes."""
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + 2 * math.prod(shape)]}
        size += 2 * math.prod(shape)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    generator = np.random.default_rng(list(path.name.encode()))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        while size > 0:
            size -= file.write(pool[generator.integers(POOL_VALUES // 2) :][: size // 2].data)


def write_checkpoint(folder: Path, layers: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_model(Path(scratch))
        config = json.loads((tiny / "config.json").read_text())
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tiny / name, folder)
    config |= {
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": VOCAB,
        "max_position_embeddings": 131072,
    }
    shapes = list(model_shapes(layers).items())
    length = math.ceil(len(shapes) / SHARDS)
    files = {
        f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors": dict(shapes[shard * length :][:length])
        for shard in range(SHARDS)
    }
    weight_map = {name: file for file, names in files.items() for name in names}
    files["medusa_lm_head.safetensors"] = {f"{head}.0.linear.weight": (HIDDEN, HIDDEN) for head in range(4)}
    values = np.random.default_rng(0).standard_normal(POOL_VALUES, np.float32) * np.float32(0.02)
    pool = values.view(np.uint16)[1::2].copy()
    with ThreadPoolExecutor(len(files)) as writers:
        list(writers.map(lambda name: write_random_file(folder / name, files[name], pool), files))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


def read_into_page_cache(path: Path) -> None:
    buffer = bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def watch_memory(job: Job, done: threading.Event) -> int:
    """The most that any one process held, less its mapped files where the kernel tells them apart."""
    peak = 0
    while not done.wait(0.02):
        for status in map(process_status, job.pids()):
            resident, mapped = (int(status.get(name, "0").split()[0]) for name in ("VmRSS", "RssFile"))
            peak = max(peak, 1024 * (resident - mapped))
    return peak


def measure(folder: Path, ranks: int, flags: list[str]) -> dict[str, float]:
    gorgon = Program(BUILD_DIR / "gorgon")
    done = threading.Event()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as watcher:
        ready = Path(scratch, "ready.json")
        command = ["serve", "--model", folder, "--grpc", "127.0.0.1:0", "--ready-file", ready, *flags]
        start = time.monotonic()
        with gorgon.start(*command, ranks=ranks) as server:
            peak = watcher.submit(watch_memory, server, done)
            try:
                server.wait_until(ready.exists, "it was ready")
                ready_seconds = time.monotonic() - start
                address = json.loads(ready.read_text())["grpc"]
                gorgon.run("generate", "--server", address, "--prompt", "Hello", "--max-tokens", 4)
                answer_seconds = time.monotonic() - start
            finally:
                done.set()
            print(server.stderr, end="", file=sys.stderr)
    return {"ready_seconds": ready_seconds, "answer_seconds": answer_seconds, "host_bytes": peak.result()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "gorgon-random-8b"))
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--layers", type=int, default=32, help="fewer, to try the script on a small machine")
    options, flags = parser.parse_known_args()

    folder = options.folder / f"{options.layers}-layers"
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_checkpoint(folder, options.layers)
    files = list(folder.glob("*.safetensors"))
    with ThreadPoolExecutor(len(files)) as readers:
        list(readers.map(read_into_page_cache, files))

    figures = measure(folder, options.ranks, flags)
    passed = figures["answer_seconds"] <= SECONDS_LIMIT and 0 < figures["host_bytes"] <= HOST_BYTES_LIMIT
    size = sum(file.stat().st_size for file in files)
    print(json.dumps({"checkpoint_bytes": size, "ranks": options.ranks, **figures, "passed": passed}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

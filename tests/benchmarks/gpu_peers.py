#!/usr/bin/env python3
"""Times `gorgon bench` beside two peers on the same GPU, all with random weights at batch 1.

cuBLAS: only a step's matrix products, in a CUDA graph. Transformers: a whole one-token step in BF16, with
a static cache and torch.compile.

    PYTHONPATH=tests tests/benchmarks/gpu_peers.py --model FOLDER [--quantize fp8] [--share-of 8]

Further flags go to `gorgon bench`.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

from harness.program import BUILD_DIR, Program


def median_ms(step, repeats=15):
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def weight_shapes(config, ranks):
    """One rank's [out, in] for a layer's four products, and for the output matrix."""
    hidden = config["hidden_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] // ranks * head_dim
    keys = max(1, config["num_key_value_heads"] // ranks) * head_dim
    channels = config["intermediate_size"] // ranks
    layer = [(queries + 2 * keys, hidden), (hidden, queries), (2 * channels, hidden), (hidden, channels)]
    return layer, (config["vocab_size"] // ranks, hidden)


def random_matrix(shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def cublas_ms(config, ranks, fp8, rows):
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    layer_shapes, output_shape = weight_shapes(config, ranks)
    # Eight layers are far more than L2 holds, so going round them reads every weight from memory.
    layers = [[random_matrix(shape, dtype) for shape in layer_shapes] for _ in range(8)]
    weights = [weight for index in range(config["num_hidden_layers"]) for weight in layers[index % 8]]
    weights.append(random_matrix(output_shape))
    inputs = {(w.shape[1], w.dtype): random_matrix((rows, w.shape[1]), w.dtype) for w in weights[-5:]}
    scale = torch.tensor(1.0, device="cuda")

    def products():
        for weight in weights:
            values = inputs[weight.shape[1], weight.dtype]
            if weight.dtype == torch.bfloat16:
                torch.nn.functional.linear(values, weight)
            else:
                torch._scaled_mm(values, weight.t(), scale, scale, out_dtype=torch.bfloat16)

    products()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        products()
    return median_ms(graph.replay)


@torch.no_grad()
def transformers_ms(folder, context):
    from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

    config = AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = StaticCache(config=config, max_cache_len=context + 64)
    token = torch.randint(config.vocab_size, (1, context), device="cuda")
    token = model(token, past_key_values=cache).logits[:, -1:].argmax(-1)
    position = torch.tensor([[context]], device="cuda")

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def next_token(token, position):
        return model(token, position_ids=position, past_key_values=cache).logits.argmax(-1)

    def step():
        token.copy_(next_token(token, position))
        position.add_(1)

    median_ms(step, repeats=5)
    return median_ms(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a folder with a config.json")
    parser.add_argument("--quantize", choices=["fp8"])
    parser.add_argument("--share-of", type=int, default=1)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--transformers", action="store_true", help="also time it; compiling takes minutes")
    options, further = parser.parse_known_args()

    flags = ["--model", options.model, "--share-of", options.share_of, "--context", options.context]
    if options.quantize:
        flags += ["--quantize", options.quantize]
    result = Program(BUILD_DIR / "gorgon").json(
        "bench", "--device", "cuda", "--random-weights", *flags, *further
    )
    config = json.loads((options.model / "config.json").read_text())
    for rows in (1, 64):
        result[f"cublas_{rows}_rows_ms"] = cublas_ms(config, options.share_of, bool(options.quantize), rows)
    if options.transformers:
        result["transformers_step_ms"] = transformers_ms(options.model, options.context)
    print(json.dumps(result))


if __name__ == "__main__":
    main()

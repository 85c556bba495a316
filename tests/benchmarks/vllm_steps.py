"""vLLM's steps by batch and prefills by length, for an FP8 shape with random weights. One JSON line each.

    PYTHONPATH=tests python tests/benchmarks/vllm_steps.py 70B/8 --batches 1 64 --prefills 2048

A step's time is what a long reply takes beyond a short one, per token, with the prompts in the prefix cache.
"""

import argparse
import json
import os
import random
import statistics
import time
from pathlib import Path

from harness.shapes import write_shape

CONTEXT, SHORT_REPLY, LONG_REPLY = 1024, 8, 72
SPARE_TOKENS = 128  # A sequence's room beyond its prompt: enough that no reply evicts a cached prompt.
COMPILE_ONLY_KV_BYTES = 2**28
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
FP8_BY_ROW = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "products": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
            "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
        }
    },
}


def write_share(folder, model, positions):
    """One rank's heads, MLP and vocabulary as a model of their own, so without communication."""
    name, _, ranks = model.partition("/")
    path = write_shape(folder, name) / "config.json"
    whole = json.loads(path.read_text())
    sharded = ["num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"]
    share = whole | {key: whole[key] // int(ranks or 1) for key in sharded}
    share |= {
        "head_dim": whole["hidden_size"] // whole["num_attention_heads"],
        "max_position_embeddings": positions,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "quantization_config": FP8_BY_ROW,
    }
    path.write_text(json.dumps(share))
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Llama shape: 8B, or 70B/8 for one rank's share of 8")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 64, 128, 256])
    parser.add_argument("--prefills", nargs="*", type=int, default=[2048, 8192, 32768])
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="with little KV memory, fill the compile cache for a run of the same batches and prefills",
    )
    options = parser.parse_args()
    if options.model.startswith("gemma"):
        parser.error("only the Llama shapes are supported")

    os.environ.update(ENVIRONMENT)  # vLLM reads some of it as it is imported.
    import vllm

    # The model's path is part of the compile cache's key, so the folder cannot be a temporary one.
    folder = Path(vllm.envs.VLLM_CACHE_ROOT, "shapes", options.model)
    positions = max([CONTEXT, *options.prefills]) + SPARE_TOKENS
    shape = write_share(folder, options.model, positions)
    graph_sizes = sorted({1, *options.batches})
    kv_tokens = max(graph_sizes[-1] * (CONTEXT + SPARE_TOKENS), positions) + SPARE_TOKENS
    token_bytes = 2 * 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
    engine = vllm.LLM(
        model=str(folder),
        skip_tokenizer_init=True,
        load_format="dummy",
        max_model_len=-1,  # All the positions. A small KV cache cuts them only after compiling.
        max_num_seqs=graph_sizes[-1],
        compilation_config={"cudagraph_capture_sizes": graph_sizes},
        kv_cache_memory_bytes=COMPILE_ONLY_KV_BYTES if options.compile_only else kv_tokens * token_bytes,
        gpu_memory_utilization=0.1,  # With the KV cache's size given, only how much must be free at start.
    )
    if options.compile_only:
        return

    def random_prompts(count, length):
        ordinary = range(2, shape["vocab_size"])
        return [vllm.TokensPrompt(prompt_token_ids=random.choices(ordinary, k=length)) for _ in range(count)]

    def reply_ms(prompts, length):
        greedy = vllm.SamplingParams(max_tokens=length, temperature=0, detokenize=False, ignore_eos=True)
        began = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        return 1000 * (time.perf_counter() - began)

    for batch in options.batches:
        prompts = random_prompts(batch, CONTEXT)
        reply_ms(prompts, SHORT_REPLY)
        extra = [reply_ms(prompts, LONG_REPLY) - reply_ms(prompts, SHORT_REPLY) for _ in range(3)]
        step_ms = statistics.median(extra) / (LONG_REPLY - SHORT_REPLY)
        print(json.dumps({"batch": batch, "ms": step_ms}), flush=True)
    for length in options.prefills:
        _, *warm = (reply_ms(random_prompts(1, length), 1) for _ in range(4))
        print(json.dumps({"prefill": length, "ms": statistics.median(warm)}), flush=True)


if __name__ == "__main__":
    main()

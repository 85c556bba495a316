"""Times plain CPU decoding beside llama.cpp, with the same 16-bit weights and threads.

    micromamba create -y -p build/llama.cpp -c conda-forge 'llama.cpp=9222=cpu*'
    PATH=$PATH:build/llama.cpp/bin python tests/benchmarks/cpu_against_llama_cpp.py --model FOLDER

Both write 128 tokens from an empty context, taking turns. Gorgon's time includes scheduling, sampling
and detokenizing; llama-bench's is the forward pass alone. Exits 1 below the required share of its speed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

TOKENS = 128
REPEATS = 2
REQUIRED_SHARE = 0.8
GGUF_TYPES = {"bf16": gguf.GGMLQuantizationType.BF16, "fp16": gguf.GGMLQuantizationType.F16}


def interleave_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, where Transformers pairs its two halves."""
    return np.stack(np.split(weight.reshape(heads, -1, weight.shape[1]), 2, axis=1), axis=2).reshape(
        weight.shape
    )


def write_gguf(model: Path, dtype: str, target: Path) -> None:
    """A Llama in one safetensors file, without the tokenizer, which llama-bench does not use."""
    config = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(model / "model.safetensors").items():
        values = tensor.float().numpy()
        if heads := rotated.get(name.split(".")[-2]):
            values = interleave_halves(values, heads)
        stored = GGUF_TYPES[dtype] if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        new_name = names.get_name(name, try_suffixes=[".weight"])
        assert new_name, f"llama.cpp has no name for {name}"
        writer.add_tensor(new_name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def time_llama_cpp(flags: argparse.Namespace, weights: Path) -> float:
    work = ["-p", 0, "-n", TOKENS, "-r", REPEATS, "-t", flags.threads]
    return float(json.loads(output_of(flags.llama_bench, "-m", weights, *work, "-o", "json"))[0]["avg_ts"])


def time_gorgon(flags: argparse.Namespace, prompts: Path) -> float:
    model = ["--model", flags.model, "--dtype", flags.dtype, "--chat-template", "{{ messages[0].content }}"]
    engine = ["--device", "cpu", "--threads", flags.threads, "--drafter", "none"]
    work = ["--data", prompts, "--max-tokens", TOKENS, "--ignore-eos", "--concurrency", 1]
    report = json.loads(output_of(flags.gorgon, "eval", "acceptance", *model, *engine, *work, "--json"))
    assert report["completion_tokens"] == report["steps"] == REPEATS * TOKENS
    return float(report["tokens_per_second"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--gorgon", default="build/gorgon")
    parser.add_argument("--dtype", choices=GGUF_TYPES, default="bf16")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        weights, prompts = Path(folder, "model.gguf"), Path(folder, "prompts.jsonl")
        write_gguf(flags.model, flags.dtype, weights)
        prompts.write_text('{"prompt": "The"}\n' * REPEATS)
        rounds = [(time_gorgon(flags, prompts), time_llama_cpp(flags, weights)) for _ in range(flags.rounds)]

    ours, theirs = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
    print(f"{flags.dtype}, {flags.threads} threads, median of {flags.rounds} rounds")
    print(f"Gorgon {ours:.1f} tokens/s, llama.cpp {theirs:.1f} tokens/s: {ours / theirs:.0%}")
    return int(ours < REQUIRED_SHARE * theirs)


if __name__ == "__main__":
    sys.exit(main())

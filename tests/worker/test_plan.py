import json
import re

import pytest

GIB = 2**30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
PARAMETERS = 70_553_706_496  # The published checkpoint's count.
HEAD_BYTES, PROJECTION_BYTES = 2 * 8192 * 8192, 2 * 128256 * 8192


def folder_with_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def plan(gorgon, tmp_path):
    model = folder_with_config(tmp_path / "model", LLAMA_70B)
    return lambda *flags: gorgon.json("plan", "--model", model, *flags)


def test_weights_and_kv_follow_from_the_shape(plan):
    whole = plan("--ranks", 1, "--gpu-memory", 140, "--drafter", "none")
    assert whole["fits"]
    assert whole["weight_bytes"] == pytest.approx(2 * PARAMETERS, rel=1e-4)
    assert whole["kv_bytes_per_token"] == 80 * 2 * 8 * 128 * 2
    parts = [whole[f"{part}_bytes"] for part in ("weight", "workspace", "reserved")]
    assert 0 <= 140 * GIB - sum(parts) - whole["kv_cache_tokens"] * whole["kv_bytes_per_token"] < GIB / 10

    eighth = plan("--ranks", 8, "--drafter", "none", "--kv-dtype", "fp8")
    assert eighth["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 8, rel=1e-3)
    assert eighth["kv_bytes_per_token"] == whole["kv_bytes_per_token"] / 16


def test_the_advice_is_the_fewest_ranks_that_fit(plan):
    refused = plan("--ranks", 1, "--gpu-memory", 36)
    assert not refused["fits"]
    plain, fp8, int4 = map(int, re.findall(r"on (\d+) ranks", refused["advice"]))
    for ranks, flags in [(plain, []), (fp8, ["--quantize", "fp8"]), (int4, ["--quantize", "int4"])]:
        assert plan("--ranks", ranks, "--gpu-memory", 36, *flags)["fits"]
        assert not plan("--ranks", ranks - 1, "--gpu-memory", 36, *flags)["fits"]
    assert "No rank count" in plan("--gpu-memory", 3)["advice"]


def test_four_bits_leave_room_on_one_card(gorgon, plan, tmp_path):
    rounded = plan("--ranks", 1, "--gpu-memory", 79, "--quantize", "int4", "--drafter", "none")
    tables = 2 * PROJECTION_BYTES
    assert rounded["weight_bytes"] == pytest.approx(tables + (PARAMETERS - tables / 2) * 4.25 / 8, rel=1e-3)
    assert rounded["kv_cache_tokens"] >= 100_000

    def stored(ranks, **settings):
        config = LLAMA_70B | {"quantization_config": {"quant_method": "gptq", **settings}}
        model = folder_with_config(tmp_path / "gptq", config)
        return gorgon.json("plan", "--model", model, "--ranks", ranks, "--drafter", "none")["weight_bytes"]

    assert stored(1) == stored(1, desc_act=True) == rounded["weight_bytes"]
    widened_outputs = 80 * 8192 * 4096 * (16 - 4.25) / 8
    assert stored(2, desc_act=True) - stored(2) == widened_outputs


def test_heads_get_an_fp8_output_matrix_only_where_memory_is_ample(plan):
    def added(*flags):
        fp8 = ["--ranks", 1, "--quantize", "fp8", *flags]
        return plan(*fp8)["weight_bytes"] - plan(*fp8, "--drafter", "none")["weight_bytes"]

    heads, copy = 4 * HEAD_BYTES / 2, PROJECTION_BYTES / 2
    assert added("--gpu-memory", 140) == pytest.approx(heads + copy, rel=1e-2)
    assert added("--gpu-memory", 80) == pytest.approx(heads, rel=1e-2)
    assert plan("--ranks", 1, "--quantize", "fp8", "--kv-cache-tokens", 26_000)["fits"]
    most = plan("--ranks", 1, "--quantize", "fp8", "--gpu-memory", 140)["kv_cache_tokens"]
    assert added("--gpu-memory", 140, "--kv-cache-tokens", most + 1) == pytest.approx(heads, rel=1e-2)


@pytest.mark.parametrize(("flags", "released"), [(["--ranks", 2], 65_504), (["--quantize", "fp8"], 26_672)])
def test_the_kv_cache_that_d026ad0_documented_still_fits(gorgon, tmp_path, flags, released):
    model = folder_with_config(tmp_path, LLAMA_70B | {"max_position_embeddings": 131072})
    assert gorgon.json("plan", "--model", model, *flags, "--kv-cache-tokens", released)["fits"]


def test_a_demand_for_kv_counts(plan):
    tokens = plan("--ranks", 2)["kv_cache_tokens"]
    assert plan("--ranks", 2, "--kv-cache-tokens", tokens)["fits"]
    assert not plan("--ranks", 2, "--kv-cache-tokens", tokens + 1)["fits"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"medusa_num_heads": 3, "medusa_num_layers": 2}, 3 * (2 * HEAD_BYTES + PROJECTION_BYTES)),
        ({"medusa_num_heads": 5, "version": "2"}, 5 * HEAD_BYTES),
        ({"model_type": "medusa", "num_heads": 2, "truncated_vocab_size": 8192}, 4 * HEAD_BYTES),
    ],
)
def test_heads_are_sized_from_their_config(plan, tmp_path, config, expected):
    heads = folder_with_config(tmp_path / "heads", config)
    added = plan("--heads", heads)["weight_bytes"] - plan("--drafter", "none")["weight_bytes"]
    assert added == pytest.approx(expected, rel=1e-3)


def test_a_model_too_large_is_refused_before_any_weight_is_read(gorgon, tmp_path):
    huge = folder_with_config(tmp_path, LLAMA_70B | {"num_hidden_layers": 1000, "intermediate_size": 2**20})
    result = gorgon.run("bench", "--model", huge, "--random-weights", expect=2, ranks=2)
    assert result.stderr.count("does not fit") == 1

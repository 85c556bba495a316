"""4-bit checkpoints, as their real writers left them. GORGON_TEST_DEVICE=cuda runs Gorgon on a GPU."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.program import DEVICE, errors_in
from harness.shapes import write_shape
from worker.four_bit.rounded import round_layers, with_fp8_inputs
from worker.four_bit.widened import widen
from worker.four_bit.write_checkpoints import CHECKPOINTS, VOCAB, WRITERS
from worker.made_checkpoints import edit_config
from worker.pytorch_reference import cast, error

TOKENS = torch.randint(VOCAB, [40], generator=torch.Generator().manual_seed(1))
PREFILL = 24
FP32_TOLERANCE = 1e-4
# ModelOpt's own model and its export round ties differently, which moves 3 weights in 10,000 by a step.
MODELOPT_TOLERANCE = 1e-2
PLAIN = ("--int4-activations", "plain")
LAYER = "model.layers.0."
DOWN = LAYER + "mlp.down_proj."


def logits_of(model, tokens):
    return model(tokens[None]).logits[0].float()


@pytest.mark.parametrize("name", WRITERS)
def test_widened_weights_give_the_writers_own_logits(name):
    writer = load_file(CHECKPOINTS / name / "writer.safetensors")
    ours = logits_of(widen(CHECKPOINTS / name), writer["tokens"])
    limit = MODELOPT_TOLERANCE if name.startswith("modelopt") else FP32_TOLERANCE
    assert error(ours, writer["logits"]) <= limit


@pytest.fixture
def run(dump_logits, tmp_path):
    def launch(*flags, ranks=1, expect=0):
        engine = ["--device", DEVICE, "--threads", 1, "--kv-cache-tokens", 256, "--max-batch-size", 4]
        engine += ["--dtype", "fp32"] if DEVICE == "cpu" else []
        task = ["--tokens", *TOKENS.tolist(), "--prefill", PREFILL, "--output", tmp_path / "logits"]
        return dump_logits.run(*engine, *flags, *task, ranks=ranks if ranks > 1 else None, expect=expect)

    return launch


@pytest.fixture
def expect_logits_of(run, tmp_path):
    """Returns the log."""

    def check(model, folder, *flags, ranks=1):
        log = run("--model", folder, "--drafter", "none", *PLAIN, *flags, ranks=ranks).stderr
        exact = logits_of(model, TOKENS)
        ours = error(load_file(tmp_path / "logits")["logits"], exact)
        # Where precision is low, the yardstick is how far PyTorch errs at that precision.
        peer = error(logits_of(cast(model, torch.bfloat16), TOKENS), exact)
        print(f"error {ours:.2e}, PyTorch's in BF16 {peer:.2e}")
        assert ours <= (FP32_TOLERANCE if DEVICE == "cpu" else 1.5 * peer)
        return log

    return check


@pytest.fixture
def edited(tmp_path):
    def edit(name, change):
        folder = shutil.copytree(CHECKPOINTS / name, tmp_path / "model")
        tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        return folder

    return edit


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", WRITERS)
def test_logits_equal_those_of_the_widened_weights(expect_logits_of, name, ranks):
    log = expect_logits_of(widen(CHECKPOINTS / name), CHECKPOINTS / name, ranks=ranks)
    assert "weights have 4 bits, as stored" in log
    assert "no place for tensor" not in log
    is_scattered = name in ("gptq_desc_act", "compressed_tensors_actorder")
    assert ("1 of the 4 matrices with 4-bit tensors are widened" in log) == (is_scattered and ranks > 1)
    assert log.count("widened") <= 1


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", WRITERS)
def test_fp8_activations_cost_what_they_do_in_pytorch(run, tmp_path, name, ranks):
    flags = ["--model", CHECKPOINTS / name, "--drafter", "none", "--int4-activations", "fp8"]
    assert "they multiply fp8 activations" in run(*flags, ranks=ranks).stderr
    model = widen(CHECKPOINTS / name)
    exact = logits_of(model, TOKENS)
    peer = error(logits_of(with_fp8_inputs(model), TOKENS), exact)
    assert 0.5 * peer <= error(load_file(tmp_path / "logits")["logits"], exact) <= 1.5 * peer


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_a_module_may_be_left_unquantized(expect_logits_of, edited, module):
    model = widen(CHECKPOINTS / "gptq_desc_act")

    def unquantize(tensors):
        for name in [name for name in tensors if module in name]:
            del tensors[name]
        tensors[f"{LAYER}{module}.weight"] = model.get_submodule(LAYER + module).weight.contiguous()

    expect_logits_of(model, edited("gptq_desc_act", unquantize), ranks=2)


def test_fused_parts_may_have_different_groups(expect_logits_of, edited):
    def shift_groups(tensors):
        tensors[LAYER + "self_attn.v_proj.g_idx"] = tensors[LAYER + "self_attn.v_proj.g_idx"].roll(1)

    folder = edited("gptq_desc_act", shift_groups)
    assert "widened" in expect_logits_of(widen(folder), folder)


def test_scattered_groups_need_no_word_in_the_config(expect_logits_of, edited):
    folder = edited("gptq_desc_act", lambda _: None)
    edit_config(folder, quantization_config={"quant_method": "gptq"})
    assert "widened" not in expect_logits_of(widen(folder), folder, ranks=3)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("vicuna_with_medusa_1", 1),
        ("qwen2_with_one_truncated_projection", 3),
        ("gemma_2", 3),
        ("chatglm", 3),
        ("block_fp8", 3),
    ],
)
def test_rounding_at_load_ignores_the_rank_count(expect_logits_of, made, name, ranks):
    model = cast(copy.deepcopy(made(name).reference.model), torch.float32).eval().requires_grad_(False)
    log = expect_logits_of(round_layers(model), made(name).model, "--quantize", "int4", ranks=ranks)
    assert "rounded without calibration" in log


@pytest.mark.parametrize("name", ["llama_3_rope_scaling_with_tgi_v2", "vicuna_with_medusa_1"])
def test_medusa_heads_in_fp8_guess_alike(run, made, tmp_path, name):
    run(*made(name).arguments(), "--quantize", "int4", "--int4-activations", "fp8", ranks=2)
    reference = copy.deepcopy(made(name).reference)
    round_layers(cast(reference.model, torch.float32))
    exact = reference.outputs(TOKENS.tolist(), PREFILL)["head_logits"]
    with_fp8_inputs(reference.model)
    from_layers = error(reference.outputs(TOKENS.tolist(), PREFILL)["head_logits"], exact)
    ours = error(load_file(tmp_path / "logits")["head_logits"], exact)
    print(f"error {ours:.3f}, of which the layers give {from_layers:.3f}")
    assert ours <= 1.5 * from_layers


def test_plan_counts_the_heads_copy_of_the_output_matrix(gorgon, tmp_path):
    model = ["--model", write_shape(tmp_path, "8B"), "--quantize", "int4"]
    auto, plain = (gorgon.json("plan", *model, *flags)["weight_bytes"] for flags in ([], PLAIN))
    assert auto - plain == pytest.approx((128256 - 4 * 4096) * 4096, rel=0.01)


def test_heads_trained_beside_it_change_no_answer(gorgon, tiny_model, tmp_path):
    model = ["--model", tiny_model, "--quantize", "int4", "--int4-activations", "fp8", "--device", DEVICE]
    budget = ["--conversations", 12, "--reply-tokens", 16, "--epochs", 1]
    gorgon.run("train-heads", *model, *budget, "--output", tmp_path / "heads")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "One two three"}\n{"prompt": "Four five"}\n')
    data = ["--data", tmp_path / "prompts.jsonl", "--max-tokens", 24, "--fixed-tree"]
    report = gorgon.json("eval", "identity", *model, "--heads", tmp_path / "heads", *data, ranks=2)
    assert report["identical"] == report["total"] == 2


def replaced(name, change):
    return lambda tensors: tensors.update({DOWN + name: change(tensors[DOWN + name]).contiguous()})


FAULTS = {
    "no zero points": ("awq", lambda tensors: tensors.pop(DOWN + "qzeros"), "qzeros is missing"),
    "groups of 64": ("gptq", replaced("scales", lambda old: old.repeat(2, 1)), "groups of 128"),
    "eight bits": ("gptq", replaced("qweight", lambda old: old.repeat(2, 1)), "4 bits in groups"),
    "another type": ("gptq", replaced("qweight", torch.Tensor.long), "has type I64; expected I32"),
    "an unknown group": ("gptq", replaced("g_idx", lambda old: old + 1), "into 3 groups of 128"),
    "one huge group": ("gptq", replaced("g_idx", torch.zeros_like), "into 3 groups of 128"),
    "an infinite scale": (
        "compressed_tensors",
        replaced("weight_scale", lambda old: old / 0),
        "finite scales",
    ),
    "too few factors": ("modelopt_w4a16", replaced("pre_quant_scale", lambda old: old[:5]), "has shape [5]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named(run, edited, fault):
    name, change, cause = FAULTS[fault]
    (message,) = errors_in(run("--model", edited(name, change), "--drafter", "none", expect=2).stderr)
    assert DOWN in message
    assert cause in message

"""Each fault ends all ranks with exit code 2 and one message, which names the file and the cause."""

import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.zip64 import rezip
from worker.made_checkpoints import HIDDEN, VOCAB, edit_config

VICUNA = "vicuna_with_medusa_1"
LLAMA = "llama_3_rope_parameters_with_tgi_v1"
QWEN = "qwen2_with_one_truncated_projection"
BIN_SHARD = "pytorch_model-00002-of-00002.bin"
PT_HEADS = "heads/medusa_lm_head.pt"
TGI_HEADS = "heads/medusa_lm_head.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1000])


def changed(changes):
    """None removes a tensor."""

    def change(path):
        tensors = load_file(path) | changes
        save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)

    return change


def saved(contents, **options):
    return lambda path: torch.save(contents, path, **options)


def list_a_stranger(path):
    index = path.with_name("pytorch_model.bin.index.json")
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | {"lost": path.name}})
    )


FAULTS = {
    "truncated safetensors": (QWEN, "model.safetensors", cut_short, "truncated"),
    "truncated archive": (VICUNA, BIN_SHARD, cut_short, "truncated"),
    "missing shard": (VICUNA, BIN_SHARD, lambda path: path.unlink(), "shard is missing"),
    "tensor not in its shard": (VICUNA, BIN_SHARD, list_a_stranger, "tensor lost is missing"),
    "missing tensor": (QWEN, "model.safetensors", changed({UP: None}), f"tensor {UP} is missing"),
    "wrong shape": (
        QWEN,
        "model.safetensors",
        changed({UP: torch.ones(16, HIDDEN)}),
        f"{UP} has shape [16, 256], but the model's config implies [272, 256]",
    ),
    "integer weights": (
        QWEN,
        "model.safetensors",
        changed({UP: torch.ones(272, HIDDEN, dtype=torch.int8)}),
        f"{UP} has type I8",
    ),
    "lfs pointer": (
        QWEN,
        "model.safetensors",
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    ),
    "unknown family": (
        QWEN,
        "config.json",
        lambda path: edit_config(path.parent, architectures=["Qwen2MoeForCausalLM"]),
        "Qwen2MoeForCausalLM",
    ),
    "missing block": (
        LLAMA,
        TGI_HEADS,
        changed({"1.1.linear.weight": None}),
        "tensor 1.1.linear.weight is missing",
    ),
    "missing bias": (
        LLAMA,
        TGI_HEADS,
        changed({"2.0.linear.bias": None}),
        "tensor 2.0.linear.bias is missing",
    ),
    "missing projection": (LLAMA, TGI_HEADS, changed({"0.2.weight": None}), "tensor 0.2.weight is missing"),
    "heads of another width": (
        LLAMA,
        TGI_HEADS,
        changed({"0.0.linear.weight": torch.ones(64, 64)}),
        "made for another model",
    ),
    "heads of another vocabulary": (
        LLAMA,
        TGI_HEADS,
        changed({"0.2.weight": torch.ones(VOCAB + 1, HIDDEN)}),
        "made for another model",
    ),
    "token outside the vocabulary": (
        QWEN,
        "heads/model.safetensors",
        changed({"medusa_heads.token_map": torch.full([100], VOCAB)}),
        f"holds id {VOCAB}",
    ),
    "missing token map": (
        QWEN,
        "heads/model.safetensors",
        changed({"medusa_heads.token_map": None}),
        "token_map is missing",
    ),
    "no heads": (VICUNA, PT_HEADS, saved({"other": torch.ones(1)}), "no tensor here belongs to Medusa heads"),
    "whole module": (VICUNA, PT_HEADS, saved(torch.nn.Linear(1, 1)), "torch.nn.modules.linear.Linear"),
    "training state": (VICUNA, PT_HEADS, saved({"step": 1}), "entry step is not a tensor"),
    "transposed view": (VICUNA, PT_HEADS, saved({"w": torch.ones(2, 3).T}), "tensor w is not contiguous"),
    "old format": (VICUNA, PT_HEADS, saved({}, _use_new_zipfile_serialization=False), "before 1.6"),
    "compressed archive": (VICUNA, PT_HEADS, lambda path: rezip(path, zipfile.ZIP_DEFLATED), "compressed"),
}


@pytest.fixture
def refusal(made, dump_logits, tmp_path):
    def damage_and_load(checkpoint, file, damage, *flags, ranks=None):
        model = shutil.copytree(made(checkpoint).model, tmp_path / "model")
        damage(model / file)
        arguments = ["--model", model, "--heads", model / "heads", "--device", "cpu", *flags]
        result = dump_logits.run(
            *arguments, "--tokens", 1, "--output", tmp_path / "out", expect=2, ranks=ranks
        )
        (message,) = [line for line in result.stderr.splitlines() if f"{model / file}: " in line]
        return message

    return damage_and_load


@pytest.mark.parametrize("fault", FAULTS)
def test_the_message_names_the_file_and_the_cause(refusal, fault):
    *damage, cause = FAULTS[fault]
    assert cause in refusal(*damage)


def test_three_ranks_give_one_message(refusal):
    assert UP in refusal(QWEN, "model.safetensors", changed({UP: None}), ranks=3)


def test_more_heads_than_there_are(refusal):
    assert "it has 5" in refusal(VICUNA, PT_HEADS, lambda _: None, "--num-medusa-heads", 6)


def test_a_pickle_is_never_executed(refusal, tmp_path):
    marker = tmp_path / "executed"

    class MakesAFile:
        def __reduce__(self):
            return open, (str(marker), "w")

    assert "open, and only tensor records" in refusal(
        VICUNA, PT_HEADS, saved({"0.0.linear.weight": MakesAFile()})
    )
    assert not marker.exists()

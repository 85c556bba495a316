"""Recurrent heads' drafts against PyTorch's. GORGON_TEST_DEVICE=cuda runs these on a GPU, in 16 bits."""

import itertools

import pytest
import torch
from safetensors.torch import save_file

from harness.program import DEVICE, errors_in
from worker.drafters.recurrent_reference import GatedHeads, Proposal, ReDrafter
from worker.drafters.searching import ENGINE, PROMPT, dump_drafts, grow, planned_bytes, row_errors
from worker.made_checkpoints import HIDDEN, VOCAB, edit_config, new_model, write_json
from worker.pytorch_reference import cast, randomize

# Gorgon folds the model's tables into the heads, in the weights' type.
PRECISION, TOLERANCE = (["--dtype", "fp32"], 1e-4) if DEVICE == "cpu" else ([], 0.1)
SIZES = {"hidden_size": HIDDEN, "vocab_size": VOCAB}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    made = new_model()
    made.folder = tmp_path_factory.mktemp("model")
    made.save_pretrained(made.folder)
    return cast(made.eval(), torch.float32)


def save(folder, heads, config, renames=(), **more):
    tensors = randomize(heads).bfloat16().state_dict()
    for old, new in renames:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    write_json(folder / "config.json", SIZES | config)
    save_file(tensors | more, folder / "model.safetensors")
    return heads.float()


def gated(folder, width=HIDDEN, real_ids=None):
    config = {"model_type": "gorgon_recurrent", "format_version": 1, "width": width, "blocks": 2, "depth": 6}
    if not real_ids:
        return save(folder, GatedHeads(HIDDEN, width, 2), config), range(VOCAB), 6
    config["truncated_vocab_size"] = len(real_ids)
    heads = GatedHeads(HIDDEN, width, 2, len(real_ids))
    return save(folder, heads, config, token_map=torch.tensor(real_ids)), real_ids, 6


def narrow_and_truncated(folder):
    return gated(folder, 72, range(2, VOCAB, 3))


def redrafter(folder, exit_dim=200, layers=2, rnn=True, renames=()):
    config = {"model_type": "recurrent_drafting_drafter", "exit_dim": exit_dim, "num_draft_layers": layers}
    heads = ReDrafter(HIDDEN, VOCAB, exit_dim, layers, rnn)
    return save(folder, heads, config | {"rnn": rnn}, renames), range(VOCAB), 5


def redrafter_without_rnn_or_input(folder):
    return redrafter(folder, 2 * HIDDEN, 1, False, [("lm_head", "0")])


def redrafter_with_plural_names(folder):
    return redrafter(folder, layers=0, renames=[("lm_head", "lm_heads"), ("input_proj", "input_projs")])


@pytest.mark.parametrize(
    ("writer", "ranks"),
    [
        *itertools.product([gated, redrafter], [None, 3]),
        (narrow_and_truncated, 3),
        (redrafter_without_rnn_or_input, None),
        (redrafter_with_plural_names, None),
    ],
)
def test_logits_at_every_depth(build_dir, model, tmp_path, writer, ranks):
    torch.manual_seed(1)
    heads, real_ids, depth = writer(tmp_path)
    flags = ["--model", model.folder, "--heads", tmp_path, *ENGINE, *PRECISION, "--tokens", *PROMPT]
    proposals = dump_drafts(build_dir, tmp_path / "drafts", *flags, "--steps", 4, ranks=ranks)
    assert any(accepted for _, accepted, _, _ in proposals.values())
    for name, (history, _, paths, logits) in proposals.items():
        proposal = Proposal(heads, model, history)
        levels = [list(level) for _, level in itertools.groupby(paths, len)]
        assert len(levels) == depth
        assert row_errors(logits, torch.cat([*map(proposal.logits_after, levels)])).max() < TOLERANCE, name
        if DEVICE == "cpu":
            assert set(paths) == expanded_by(proposal, real_ids, depth)


def expanded_by(proposal, real_ids, depth):
    expanded = set()

    def logits_after(paths):
        expanded.update(paths)
        return proposal.logits_after(paths)

    grow(logits_after, torch.tensor(real_ids), depth)
    return expanded


@pytest.mark.parametrize(
    ("changes", "flags", "complaint"),
    [
        ({"hidden_size": 512}, [], "hidden_size is 512, but this drafter was made for another model"),
        ({"format_version": 2}, [], "format_version is of a later Gorgon"),
        ({"width": 64}, [], "hidden_proj.weight"),
        ({"vocab_size": VOCAB}, ["--drafter", "medusa"], "holds recurrent heads, not Medusa heads"),
        ({"model_type": "other"}, ["--drafter", "recurrent"], "describes no recurrent heads"),
        ({}, ["--drafter", "recurrent,eagle3"], "recurrent or eagle3, not both"),
        ({}, ["--medusa-choices", "[[0]]"], "grow their own tree"),
    ],
)
def test_heads_that_do_not_fit_are_refused(gorgon, model, tmp_path, changes, flags, complaint):
    gated(tmp_path)
    edit_config(tmp_path, **changes)
    command = ["generate", "--model", model.folder, "--heads", tmp_path, "--prompt-token-ids", 1, *ENGINE]
    assert complaint in errors_in(gorgon.run(*command, *flags, expect=2).stderr)[0]


def test_plan_counts_the_heads_and_their_folded_tables(gorgon, model, tmp_path):
    heads, _, _ = gated(tmp_path, width=64)
    added, _ = planned_bytes(gorgon, model.folder, tmp_path)
    parameters = sum(parameter.numel() for parameter in heads.parameters()) + 2 * VOCAB * 64
    assert added == pytest.approx(2 * parameters, rel=0.02)

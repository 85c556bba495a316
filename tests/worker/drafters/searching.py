"""What the tests of drafters that search have in common. A path is a tuple of drafts."""

import torch
from safetensors.torch import load_file

from harness.program import DEVICE, Program
from worker.made_checkpoints import VOCAB

ROOT_WIDTH, WIDTH, DRAFTS = 24, 10, 63
PROMPT = torch.randint(VOCAB, [37], generator=torch.Generator().manual_seed(1)).tolist()
ENGINE = ["--device", DEVICE, "--threads", 1, "--kv-cache-tokens", 2048, "--max-batch-size", 4]
TREES = 9 if DEVICE == "cpu" else 20  # On a GPU, rounding decides which paths are accepted.
FP32_TOLERANCE = 1e-4


def grow(logits_after, real_ids, depth):
    """The tree's paths, likeliest first. `logits_after` takes the paths of one level."""
    scores, frontier = {}, [()]
    for _ in range(depth):
        children = {}
        for path, logits in zip(frontier, logits_after(frontier), strict=True):
            logprobs, ids = logits.log_softmax(-1).topk(min(WIDTH if path else ROOT_WIDTH, len(logits)))
            for logprob, token in zip(logprobs.tolist(), real_ids[ids].tolist(), strict=True):
                children[(*path, token)] = scores.get(path, 0) + logprob
        scores |= children
        frontier = sorted(children, key=children.get, reverse=True)[:WIDTH]
    return sorted(scores, key=scores.get, reverse=True)[:DRAFTS]


def count_steps(tree_after, tokens, prompt_length):
    """How many steps an answer takes, if each verifies one whole tree. The first runs the prompt."""
    known, steps = prompt_length + 1, 1
    while known < len(tokens):
        known += 1 + sum(
            list(path) == tokens[known : known + len(path)] for path in tree_after(tokens[:known])
        )
        steps += 1
    return steps


def dump_drafts(build_dir, output, *flags, ranks=None):
    """Each proposal's history, accepted nodes, paths and logits, by its name."""
    Program(build_dir / "dump_drafts").run(*flags, "--output", output, ranks=ranks)
    tensors = load_file(output)
    return {
        name: (
            tensors[f"{name}.history"].int().tolist(),
            tensors[f"{name}.accepted"].int().tolist(),
            [
                tuple(token for token in path if token >= 0)
                for path in tensors[f"{name}.paths"].int().tolist()
            ],
            tensors[f"{name}.logits"],
        )
        for name in {key.split(".")[0] for key in tensors}
    }


def planned_bytes(gorgon, model, heads):
    """What the drafter adds to the weights, and to each token of the KV cache."""
    plain = gorgon.json("plan", "--model", model, "--drafter", "none")
    drafting = gorgon.json("plan", "--model", model, "--heads", heads)
    return [drafting[key] - plain[key] for key in ("weight_bytes", "kv_bytes_per_token")]


def row_errors(logits, exact):
    return (logits - exact).norm(dim=-1) / exact.norm(dim=-1)


def assert_logits_match(proposals, pair, depth=7):
    """`pair` gives PyTorch's logits(history, paths), and in_type() the same at another precision."""
    assert {"prompt", "after_plain_steps", "prefix_hit", "fork"} < proposals.keys()
    accepted = [nodes for _, nodes, _, _ in proposals.values()]
    assert any(1 < len(nodes) < min(nodes[-1], 7) for nodes in accepted if nodes), "no KV had to move"

    rounded = None if DEVICE == "cpu" else pair.in_type(torch.bfloat16)
    ours, peers = {}, []
    for name, (history, _, paths, logits) in proposals.items():
        assert {len(path) for path in paths} == set(range(depth))
        exact = pair.logits(history, paths)
        ours[name] = row_errors(logits, exact).median() if rounded else row_errors(logits, exact).max()
        if rounded:
            peers.append(row_errors(rounded.logits(history, paths), exact).median())
    # Where precision is low, the yardstick is how far PyTorch errs at that precision.
    limit = 2 * max(peers) if rounded else FP32_TOLERANCE
    print(f"error {max(ours.values()):.2e}, limit {limit:.2e}")
    assert {name: error for name, error in ours.items() if not error <= limit} == {}

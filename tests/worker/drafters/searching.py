"""What the tests of drafters that search have in common. A path is a tuple of drafts."""

from safetensors.torch import load_file

from harness.program import Program

WIDTH, DRAFTS = 10, 63


def grow(logits_after, real_ids, depth):
    """The tree's paths, likeliest first. `logits_after` takes the paths of one level."""
    scores, frontier = {}, [()]
    for _ in range(depth):
        children = {}
        for path, logits in zip(frontier, logits_after(frontier), strict=True):
            logprobs, ids = logits.log_softmax(-1).topk(WIDTH)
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


def row_errors(logits, exact):
    return (logits - exact).norm(dim=-1) / exact.norm(dim=-1)

"""Lookahead decoding against a version that asks Transformers for each column's token."""

import pytest
import torch

from harness.program import DEVICE, errors_in
from worker.drafters.searching import ENGINE
from worker.made_checkpoints import new_model
from worker.pytorch_reference import cast

PROMPT, TOKENS, VOCAB = [3, 1, 4, 1, 5, 9, 2, 6], 80, 48


@torch.no_grad()
def next_token(model, tokens):
    """Greedy, with no three tokens twice: an answer that loops would need no window."""
    logits = model(torch.tensor([tokens])).logits[0, -1]
    logits[[tokens[at] for at in range(2, len(tokens)) if tokens[at - 2 : at] == tokens[-2:]]] = -torch.inf
    return logits.argmax().item()


def lookahead_steps(model, tokens, width, size, most_guesses, pools=True):
    """How many steps greedy lookahead takes to make `tokens`. The first runs the prompt."""
    known, steps, pool = len(PROMPT) + 1, 1, []
    columns = [
        [tokens[known - 1 - (level * width + column) % known] for level in range(size - 1)]
        for column in range(width)
    ]
    while known < len(tokens):
        history = tokens[:known]
        columns[0][0] = history[-1]
        written = [(end, history[end - size : end]) for end in range(size, known + 1)]
        newest_first = sorted(written + pool, key=lambda entry: -entry[0])
        guesses = dict.fromkeys(tuple(gram[1:]) for _, gram in newest_first if gram[0] == history[-1])
        paths = [
            ([first for first, *_ in columns[:index]] + column)[1:] for index, column in enumerate(columns)
        ]
        drawn = [next_token(model, history + path) for path in paths]

        # The window is part of the tree, so it may be accepted too.
        drafts = [*list(guesses)[:most_guesses], *paths]
        future = tokens[known:]
        known += 1 + max(
            sum(list(draft[: n + 1]) == future[: n + 1] for n in range(len(draft))) for draft in drafts
        )
        steps += 1
        grams = [[*column, token] for column, token in zip(columns, drawn, strict=True)]
        pool = (pool + [(known, gram) for gram in grams])[-512:] if pools else []
        columns = [gram[1:] for gram in grams]
    return steps


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(2)
    made, folder = new_model(vocab_size=VOCAB).eval(), tmp_path_factory.mktemp("model")
    made.save_pretrained(folder)
    return cast(made, torch.float32), folder


@pytest.mark.skipif(DEVICE != "cpu", reason="needs FP32 arithmetic")
@pytest.mark.parametrize(("shape", "ranks"), [((5, 5, 5), None), ((7, 3, 7), 3), ((8, 2, 8), None)])
def test_the_engine_takes_as_many_steps_as_predicted(gorgon, model, shape, ranks):
    reference, folder = model
    request = ["--prompt-token-ids", ",".join(map(str, PROMPT)), "--max-tokens", TOKENS, "--temperature", 0]
    flags = [
        "--model",
        folder,
        *ENGINE,
        "--lookahead",
        ",".join(map(str, shape)),
        "--fixed-tree",
        "--ignore-eos",
    ]
    answer = gorgon.json("generate", *flags, *request, "--no-repeat-ngram-size", 3, ranks=ranks)["results"][0]
    tokens = PROMPT + answer["choices"][0]["token_ids"]
    assert answer["usage"]["steps"] == lookahead_steps(reference, tokens, *shape)
    assert answer["usage"]["steps"] != lookahead_steps(reference, tokens, *shape, pools=False), (
        "the pool went unused"
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--lookahead", "7,5,7"], "the nearest that fits is 5,5,7"),
        (["--lookahead", "4,4,4", "--max-draft-len", 20], "at most 21; the nearest that fits is 3,4,4"),
        (["--lookahead", "1,1,0"], "the nearest that fits is 1,2,1"),
        (["--lookahead", "2147483647,2147483647,2147483647"], "does not fit"),
        (["--lookahead", "5,5"], "is not three numbers"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(gorgon, tiny_model, flags, complaint):
    refused = gorgon.run("generate", "--model", tiny_model, "--prompt", "a", *flags, expect=2)
    assert complaint in errors_in(refused.stderr)[0]

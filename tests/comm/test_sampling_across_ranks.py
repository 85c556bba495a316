"""Rows whose options need whole logits are sampled by their owners, to the same effect."""

import pytest

from harness.program import DEVICE

OPTIONS = {
    "top_p": ["--temperature", 0.9, "--top-p", 0.8, "--top-k", 40, "--min-p", 0.02, "--logprobs", 3],
    "prompt_logprobs": ["--temperature", 0, "--prompt-logprobs", 2, "--logprobs", 1],
    "typical": ["--temperature", 1.5, "--acceptance", "typical", "--logprobs", 0],
}


def leaves(value):
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


@pytest.mark.skipif(DEVICE != "cpu", reason="only FP32 agrees so closely across rank counts")
@pytest.mark.parametrize("options", OPTIONS)
def test_owners_give_one_ranks_tokens_and_scores(gorgon, tiny_flags, options):
    def answers(ranks):
        request = ["--prompt", "1, 2, 3,", "a", "xy xy xy", "--max-tokens", 20, "--ignore-eos", "--seed", 3]
        flags = [*tiny_flags, "--dtype", "fp32", "--fixed-tree", *request, *OPTIONS[options]]
        results = gorgon.json("generate", *flags, ranks=ranks)["results"]
        return list(leaves([(result["choices"] + [result.get("prompt_logprobs")]) for result in results]))

    alone = answers(None)
    assert sum(isinstance(leaf, float) for leaf in alone) >= 60
    for ranks in (2, 5):
        assert answers(ranks) == pytest.approx(alone, abs=1e-3)

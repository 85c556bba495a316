"""Decoding options, with the tree on, against Transformers: on SmolLM2, and more widely on a tiny model."""

import json

import pytest

from exactness import transformers_oracle as oracle

FP32 = ["--device", "cpu", "--dtype", "fp32", "--kv-cache-tokens", 2048]
FIXED_TREE = ["--fixed-tree", "--max-draft-len", 5]
TOLERANCE = 1e-3
REPETITIVE = ["--prompt", "The cat sat on the mat. The cat sat on the mat. The cat"]
QUESTION = ["--chat", "--prompt", "What is the capital of France?"]


def client(gorgon, server):
    def ask(prompt, sampling):
        flags = ["--temperature", 0]
        for name, value in sampling.items():
            values = value if isinstance(value, list) else [value]
            flags += [f"--{name}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
        return gorgon.json("generate", "--server", server.grpc, *prompt, *flags)["results"][0]

    return ask


@pytest.fixture(scope="module")
def ask_smollm2(gorgon, smollm2):
    with gorgon.serve("--model", smollm2, *FP32, "--threads", 1, *FIXED_TREE) as server:
        yield client(gorgon, server)


@pytest.fixture(scope="module")
def ask_tiny(gorgon, tiny_flags):
    with gorgon.serve(*tiny_flags, *FP32, *FIXED_TREE) as server:
        yield client(gorgon, server)


def assert_like_transformers(folder, result, sampling):
    expected = oracle.generate(folder, result["prompt_token_ids"], sampling)
    assert [choice["token_ids"] for choice in result["choices"]] == expected["tokens"]
    if expected["scores"]:
        scores = [choice["beam_score"] for choice in result["choices"]]
        assert scores == pytest.approx(expected["scores"], abs=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"bad_words": ["sat", "the mat"]},
        {"no_repeat_ngram_size": 3},
        {"repetition_penalty": 1.1, "bad_words": ["on the"], "no_repeat_ngram_size": 4},
    ],
    ids="+".join,
)
def test_greedy_with_penalties_and_bans(smollm2, ask_smollm2, options):
    sampling = {"max_tokens": 20, **options}
    result = ask_smollm2(REPETITIVE, sampling)
    assert_like_transformers(smollm2, result, sampling)
    unruled = oracle.generate(smollm2, result["prompt_token_ids"], {"max_tokens": 20})
    assert result["choices"][0]["token_ids"] != unruled["tokens"][0], "the options changed nothing"


def test_logprobs_of_a_cached_prompt_and_of_its_answer(smollm2, ask_smollm2):
    ask_smollm2(QUESTION, {"max_tokens": 1})
    assert ask_smollm2(QUESTION, {"max_tokens": 1})["usage"]["cached_tokens"] > 0
    result = ask_smollm2(QUESTION, {"max_tokens": 6, "prompt_logprobs": 3, "logprobs": 3})
    choice = result["choices"][0]
    expected = oracle.score(smollm2, result["prompt_token_ids"] + choice["token_ids"], 3)

    scores = result["prompt_logprobs"] + choice["logprobs"]
    assert [score["logprob"] for score in scores] == pytest.approx(expected["logprobs"], abs=TOLERANCE)
    assert [[other["token_id"] for other in score["top"]] for score in scores] == expected["top_ids"]
    top_logprobs = [other["logprob"] for score in scores for other in score["top"]]
    assert top_logprobs == pytest.approx(expected["top_logprobs"], abs=TOLERANCE)
    assert choice["cumulative_logprob"] == pytest.approx(sum(expected["logprobs"][-6:]), abs=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"early_stopping": False},
        {"early_stopping": True, "length_penalty": 0.0},
        {"early_stopping": "never", "length_penalty": 2.0, "repetition_penalty": 1.3},
    ],
    ids=lambda options: str(options["early_stopping"]),
)
def test_beam_search(smollm2, ask_smollm2, options):
    sampling = {"max_tokens": 14, "num_beams": 3, "n": 3, **options}
    assert_like_transformers(smollm2, ask_smollm2(QUESTION, sampling), sampling)


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
def test_each_way_of_ending_a_beam_search(tiny_model, ask_tiny, width, length_penalty):
    for early_stopping in [True, False, "never"]:
        sampling = {
            "max_tokens": 24,
            "num_beams": width,
            "n": width,
            "length_penalty": length_penalty,
            "early_stopping": early_stopping,
            "stop_token_ids": list(range(0, 256, 12)),
        }
        assert_like_transformers(tiny_model, ask_tiny(["--prompt", "1, 2, 3,"], sampling), sampling)


@pytest.mark.parametrize("beams", [{}, {"num_beams": 4, "n": 2}], ids=["greedy", "beams"])
def test_all_rules_at_once(tiny_model, ask_tiny, beams):
    sampling = {
        "max_tokens": 40,
        "min_tokens": 25,
        "stop_token_ids": list(range(3, 256, 9)),
        "logit_bias": {"97": 4.0, "98": 3.5},
        "bad_words": ["ab"],
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 2,
        **beams,
    }
    assert_like_transformers(tiny_model, ask_tiny(["--prompt", "1, 2, 3,"], sampling), sampling)

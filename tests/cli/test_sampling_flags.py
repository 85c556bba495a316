import shutil

import pytest

from harness.program import errors_in
from harness.tiny_model import VOCAB


def test_a_fraction_needs_no_leading_zero(gorgon, tiny_flags):
    def tokens(*flags):
        request = ["--prompt", "1, 2, 3,", "--max-tokens", 12, "--ignore-eos", "--seed", 1]
        result = gorgon.json("generate", *tiny_flags, *request, *flags)["results"][0]
        return result["choices"][0]["token_ids"]

    both = tokens("--temperature", 0.4, "--top-p", 0.5)
    assert tokens("--temperature", ".4", "--top-p", ".5") == both
    # Or a flag that was read as its default would pass.
    assert tokens("--temperature", 0.4) != both != tokens("--top-p", 0.5)


def test_tensorrt_llms_values_are_taken(gorgon, tiny_flags):
    def tokens(*flags):
        request = ["--prompt", "1, 2, 3,", "--max-tokens", 12, "--seed", 1]
        return gorgon.json("generate", *tiny_flags, *request, *flags)["results"][0]["choices"][0]["token_ids"]

    defaults = ["--temperature", "1.0", "--top_k", 1, "--top_p", "0.0", "--early_stopping", 1]
    greedy = tokens("--temperature", 0, "--dtype", "fp16")
    assert tokens(*defaults, "--dtype", "float16") == greedy
    assert tokens(*defaults, "--num_beams", 3) == tokens("--num-beams", 3, "--early-stopping", "true")
    assert tokens(*defaults, "--top_k", 50) == tokens("--top-k", 50) != greedy


@pytest.mark.parametrize(
    ("command", "flags", "complaint"),
    [
        ("generate", ["--top-p", 2], "top_p must be"),
        ("generate", ["--num-beams", 2, "--top-k", 5], "top_k cannot be combined"),
        ("generate", ["--min-tokens", 9, "--max-tokens", 8], "min_tokens must be"),
        ("generate", ["--response-format", '{"type": "yaml"}'], "response_format.type"),
        ("eval summarize", ["--temperature", -1], "temperature must be"),
        ("bench", ["--n", 0], "n must be"),
    ],
)
def test_a_bad_one_is_refused_before_the_model_is_looked_for(gorgon, command, flags, complaint):
    source = {"generate": ["--prompt", "a"], "eval summarize": ["--data", "unread"], "bench": []}[command]
    result = gorgon.run(*command.split(), *source, "--model", "/not/even/loaded", *flags, expect=2)
    assert complaint in errors_in(result.stderr)[0]


def test_a_bad_token_id_is_refused_before_the_weights_load(gorgon, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    flags = ["--model", tmp_path, "--device", "cpu", "--prompt", "a", "--stop-token-ids", VOCAB]
    [error] = errors_in(gorgon.run("generate", *flags, expect=2, ranks=2).stderr)
    assert f"stop_token_ids has the token id {VOCAB}" in error

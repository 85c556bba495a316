def test_a_fraction_needs_no_leading_zero(gorgon, tiny_flags):
    def tokens(*flags):
        request = ["--prompt", "1, 2, 3,", "--max-tokens", 12, "--ignore-eos", "--seed", 1]
        result = gorgon.json("generate", *tiny_flags, *request, *flags)["results"][0]
        return result["choices"][0]["token_ids"]

    both = tokens("--temperature", 0.4, "--top-p", 0.5)
    assert tokens("--temperature", ".4", "--top-p", ".5") == both
    # Or a flag that was read as its default would pass.
    assert tokens("--temperature", 0.4) != both != tokens("--top-p", 0.5)

def test_a_fraction_needs_no_leading_zero(gorgon, tiny_flags):
    def tokens(*flags):
        request = ["--prompt", "1, 2, 3,", "--max-tokens", 12, "--ignore-eos", "--seed", 1]
        result = gorgon.json("generate", *tiny_flags, *request, *flags)["results"][0]
        return result["choices"][0]["token_ids"]

    assert tokens("--temperature", ".8", "--top-p", ".9") == tokens("--temperature", 0.8, "--top-p", 0.9)

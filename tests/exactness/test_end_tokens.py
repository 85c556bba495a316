import json
import shutil


def test_either_end_id_of_the_generation_config_stops(gorgon, tiny_flags, tiny_model, tmp_path):
    def answers(*flags):
        prompts = ["--prompt", "1, 2, 3,", "a, b, c,", "--max-tokens", 12, "--temperature", 0]
        results = gorgon.json("generate", *tiny_flags, "--fixed-tree", *prompts, *flags)["results"]
        return [result["choices"][0] for result in results]

    first, second = (choice["token_ids"] for choice in answers("--ignore-eos"))
    ends = [next(t for t in first[2:] if t not in second), next(t for t in second[2:] if t not in first)]
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))

    for choice, whole, end in zip(answers("--model", model), [first, second], ends, strict=True):
        assert choice["token_ids"] == whole[: whole.index(end) + 1]
        assert choice["finish_reason"] == "stop"

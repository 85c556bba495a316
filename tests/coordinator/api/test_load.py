"""`gorgon bench --server`."""

import json

from harness.clients import Metrics, wait_until_idle

LATENCIES = ["time_to_first_token_ms", "inter_token_latency_ms", "time_per_output_token_ms", "end_to_end_ms"]


def test_random_prompts_at_a_concurrency(gorgon, server, stub):
    wait_until_idle(stub)
    before = Metrics(server.http).total("vllm:generation_tokens_total")
    flags = ["--prompt-tokens", 40, "--max-tokens", 200, "--concurrency", 4, "--requests", 10]
    report = gorgon.json("bench", "--server", server.grpc, *flags)
    assert (report["succeeded"], report["prompt_tokens"], report["cached_tokens"]) == (10, 400, 0)
    generated = Metrics(server.http).total("vllm:generation_tokens_total") - before
    assert report["completion_tokens"] == generated == 2000 and report["tokens_per_step"] >= 1
    assert all(0 < report[name]["median"] <= report[name]["p99"] for name in LATENCIES)


def test_a_prompt_file_at_a_rate_with_one_failure(gorgon, server, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text("".join(json.dumps({"turns": [text]}) + "\n" for text in ("Hi", "x" * 3000, "Hello")))
    flags = ["--data", data, "--chat", "--rate", 100, "--max-tokens", 4]
    report = gorgon.json("bench", "--server", server.grpc, *flags, expect=1)
    assert (report["succeeded"], report["failed"]) == (2, 1) and "too long" in report["first_error"]
    assert report["prompt_tokens"] == 2 * len("_user: _assistant: ") + len("HiHello")

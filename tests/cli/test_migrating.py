"""Runs the commands of docs/migrating.md, with the tiny model in Vicuna's place."""

import json
import re
import shlex

import pytest

from harness.program import CHECKOUT, errors_in

PAGE = (CHECKOUT / "docs/migrating.md").read_text()


@pytest.fixture
def run(gorgon, tiny_flags, tmp_path):
    def run_command(start, **options):
        [command] = re.findall(rf"^gorgon ({start} .*)", PAGE.replace("\\\n", ""), re.MULTILINE)
        return gorgon.run(*shlex.split(command), *tiny_flags, "--json", cwd=tmp_path, **options)

    return run_command


def test_the_medusa_example(run):
    results = json.loads(run("generate", ranks=2).stdout)["results"]
    assert [bool(result["choices"][0]["token_ids"]) for result in results] == [True, True]


def test_summarize(run, tmp_path):
    rows = [{"article": "word " * 300, "highlights": "A word."}] + 24 * [{"article": "a", "highlights": "b"}]
    (tmp_path / "cnn_dailymail.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = run("eval summarize", expect=1)
    report = json.loads(result.stdout)
    assert (report["samples"], report["truncated"]) == (20, 1)
    # Noise passes neither gate.
    assert [error.split()[0] for error in errors_in(result.stderr)] == ["rouge1", "perplexity"]


def test_ar_validate(run, tmp_path):
    rows = [{"category": category, "prompt": ["1, 2, 3,", "Go on."]} for category in ["math", "writing"]]
    (tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = json.loads(run("eval acceptance").stdout)
    assert 1 <= report["modelopt_ar"] <= 4 and list(report["modelopt_ar_per_category"]) == ["math", "writing"]


def test_the_tables_name_only_flags_that_exist(gorgon):
    commands = [["serve"], ["generate"], ["eval", "summarize"], ["eval", "acceptance"]]
    known = {word for command in commands for word in gorgon.run("help", *command).stdout.split()}
    ours = " ".join(line.split(" | ")[-1] for line in PAGE.splitlines() if line.startswith("| "))
    named = set(re.findall(r"--[a-z][\w-]+", ours)) - {"--bind-to"}
    assert len(named) > 20 and named - known == set()

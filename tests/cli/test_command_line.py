"""Help, advice, and prompts from standard input."""

import json

import pytest

from harness.program import Job, errors_in


def test_help_for_a_command(gorgon):
    assert gorgon.run("help", "serve").stdout == gorgon.run("serve", "--help").stdout
    assert "--ar-lower-bound" in gorgon.run("help", "eval", "acceptance").stdout
    assert "eval acceptance" in gorgon.run("help", "eval").stdout


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("serve --max-seq-lenn 9", "the nearest flag is --max-seq-len;"),
        ("serve --tensor-parallel-size 2", "mpirun -np"),
        ("serve --max-model-len 9", "use --max-seq-len;"),
        ("serve org/name", "such as --model"),
        ("eval sumarize", "the nearest is `eval summarize`"),
        ("server org/name", "the nearest is `serve`"),
    ],
)
def test_a_slip_gets_advice(gorgon, arguments, advice):
    assert advice in errors_in(gorgon.run(*arguments.split(), expect=2).stderr)[0]


@pytest.mark.parametrize(
    ("piped", "flags", "ranks", "prompts"),
    [
        (b"\xef\xbb\xbfone\r\n\r\ntwo\r\n", [], 2, [b"one\n\ntwo"]),
        (b"piped", ["--prompt", "given", "-"], None, [b"given", b"piped"]),
        (b"piped", ["--prompt", "given"], None, [b"given"]),
        (b"", ["--prompt", "-"], None, [b"-"]),
    ],
)
def test_a_prompt_from_standard_input(gorgon, tiny_flags, tmp_path, piped, flags, ranks, prompts):
    (tmp_path / "piped").write_bytes(piped)
    command = gorgon.command("generate", *tiny_flags, *flags, "--max-tokens", 1, "--json", ranks=ranks)
    with Job(["sh", "-c", 'cat piped | "$@"', "sh", *command], cwd=tmp_path) as job:
        assert job.wait() == 0, job.stderr
        assert [bytes(result["prompt_token_ids"]) for result in json.loads(job.stdout)["results"]] == prompts


def test_no_prompt_at_all(gorgon):
    assert (
        "give --prompt"
        in errors_in(gorgon.run("generate", "--model", "/not/even/loaded", expect=2).stderr)[0]
    )

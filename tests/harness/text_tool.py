"""Drives tests/coordinator/text/tool/text_tool.cpp."""

import json
import subprocess

from harness.program import BUILD_DIR, PATIENCE


def run_tool(arguments, questions=(), env=None):
    command = [BUILD_DIR / "text_tool", *arguments]
    lines = "".join(json.dumps(question) + "\n" for question in questions)
    return subprocess.run(
        command, input=lines, capture_output=True, encoding="utf-8", env=env, timeout=PATIENCE
    )


def ask(arguments, questions, env=None):
    """One answer for each question."""
    result = run_tool(arguments, questions, env)
    assert result.returncode == 0, result.stderr
    answers = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    assert len(answers) == len(questions)
    return answers


def refusal(arguments, questions=(), env=None):
    """The message with which the tool refuses its input."""
    result = run_tool(arguments, questions, env)
    assert result.returncode == 2, (result.returncode, result.stderr)
    return result.stderr


def encode(tokenizer, texts, special=False):
    answers = ask(["encode", tokenizer], [{"text": text, "special": special} for text in texts])
    return [answer["ids"] for answer in answers]

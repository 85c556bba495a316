"""The package as pip installs it, in new environments outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import venv

import pytest

from harness.program import CHECKOUT, PATIENCE


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result


def install(source, folder):
    """Returns the new environment's Python."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source, cwd=folder)
    return python


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT / "python", cwd=folder)
    [wheel] = folder.glob("gorgon-*-py3-none-any.whl")
    return install(wheel, folder)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """From a repository of its own, since the checkout's HEAD may lack the changes under test."""
    folder = tmp_path_factory.mktemp("git")
    repository = folder / "repository"
    for name in ("python", "proto"):
        shutil.copytree(CHECKOUT / name, repository / name)
    shutil.copy(CHECKOUT / ".gitignore", repository)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=Test"]):
        run(*git, *command, cwd=repository)
    return install(f"git+{repository.as_uri()}#subdirectory=python", folder)


@pytest.fixture(scope="module")
def expected(gorgon, smollm2):
    """What the README's example must print."""
    prompt = "The capital of France is"
    sampling = ["--temperature", 0.8, "--top-p", 0.95, "--seed", 1]
    flags = ["--model", smollm2, "--max-seq-len", 1024, "--prompt", prompt, *sampling]
    [choice] = gorgon.json("generate", *flags, ranks=2)["results"][0]["choices"]
    assert "Paris" in choice["text"]
    return f"{prompt} {choice['text']} {choice['token_ids']}\n"


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_readmes_example_gives_the_tokens_of_generate(request, source, expected, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    result = run(request.getfixturevalue(source), "-I", "-c", example, cwd=tmp_path)
    assert result.stdout == expected
    assert "2 ranks" in result.stderr


def test_it_is_typed_and_needs_only_grpcio_and_protobuf(from_wheel, gorgon, tmp_path):
    code = """
import importlib.metadata as metadata, json, gorgon.v1.gorgon_pb2_grpc
own = metadata.distribution("gorgon")
print(json.dumps([own.version, own.requires, [file.name for file in own.files]]))
"""
    version, requires, files = json.loads(run(from_wheel, "-I", "-c", code, cwd=tmp_path).stdout)
    assert gorgon.run("--version").stdout == f"gorgon {version}\n"
    assert sorted(re.match(r"\w+", one)[0] for one in requires) == ["grpcio", "protobuf"]
    assert {"py.typed", "gorgon_pb2.pyi"} <= set(files)


def test_the_example_client_streams(from_wheel, gorgon, tiny_flags, tmp_path):
    with gorgon.serve(*tiny_flags) as server:
        command = [from_wheel, "-I", CHECKOUT / "examples/client.py", server.grpc, "Hi"]
        result = run(*command, cwd=tmp_path)
    assert result.stdout.endswith("\n") and re.fullmatch(r"\d+ tokens in \d+ steps\n", result.stderr)

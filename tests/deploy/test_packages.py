"""The tarball and the .deb, unpacked far from the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.program import CHECKOUT, Program

HOST_LIBRARIES = r"lib(c|m|gcc_s|stdc\+\+|mpi|cuda.*|cublas.*|nccl)\.so"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory, gorgon):
    folder = tmp_path_factory.mktemp("packages")
    output_of(CHECKOUT / "deploy/package.sh", folder)
    return folder


@pytest.fixture(scope="module")
def unpacked(packages):
    [tarball] = packages.glob("gorgon-*.tar.gz")
    root = packages / "some other place"
    root.mkdir()
    output_of("tar", "-xf", tarball, "-C", root, "--strip-components=1")
    return root


def test_the_tarball_serves_with_its_own_heads(unpacked, smollm2):
    program = Program(unpacked / "bin/gorgon")
    with program.serve(
        "--model", smollm2, "--device", "cpu", "--max-seq-len", 256, ranks=2, cwd="/"
    ) as server:
        question = ["--chat", "--prompt", "What is the capital of France?", "--temperature", 0]
        answer = program.run("generate", "--server", server.grpc, *question, "--max-tokens", 10).stdout
        assert "Paris" in answer
        assert str(unpacked / "share/gorgon/heads") in server.stderr
    assert (unpacked / "share/gorgon/proto/gorgon/v1/gorgon.proto").is_file()
    assert (unpacked / "share/gorgon/python/pyproject.toml").is_file()


def test_the_tarball_brings_all_libraries_but_the_hosts(unpacked):
    program = unpacked / "bin/gorgon"
    found = dict(re.findall(r"(\S+) => (.+) \(", output_of("ldd", program)))
    needed = re.findall(r"NEEDED.*\[(lib.+)\]", output_of("readelf", "--dynamic", program))
    foreign = [name for name in needed if not Path(found[name]).resolve().is_relative_to(unpacked)]
    assert [name for name in foreign if not re.match(HOST_LIBRARIES, name)] == []
    assert any(name.startswith("libmpi") for name in foreign)


@pytest.mark.skipif(not shutil.which("dpkg"), reason="there is no dpkg")
def test_the_tarball_has_the_licenses_of_what_it_bundles(unpacked):
    docs = unpacked / "share/doc/gorgon"
    assert "Apache License" in (docs / "LICENSE").read_text()
    names = " ".join(path.name for path in (docs / "licenses").iterdir())
    assert [
        part for part in ("libgrpc++", "libcurl", "libssl", "libcli11", "boost") if part not in names
    ] == []


@pytest.mark.skipif(not shutil.which("dpkg"), reason="there is no dpkg")
def test_the_deb_names_its_dependencies_and_runs(packages, tmp_path):
    [deb] = packages.glob("gorgon_*.deb")
    depends = output_of("dpkg-deb", "--field", deb, "Depends")
    assert "libgrpc++" in depends and "openmpi-bin" in depends
    output_of("dpkg-deb", "--extract", deb, tmp_path)
    assert output_of(tmp_path / "usr/bin/gorgon", "--version").startswith("gorgon ")
    assert list((tmp_path / "usr/share/gorgon/heads").glob("*/*.safetensors"))
    assert not (tmp_path / "usr/lib").exists()

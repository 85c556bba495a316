"""Starting ranks: on any count, across hosts, and with flags or files that are wrong."""

import os
import shutil
import time
from pathlib import Path

import pytest

from harness.batch_files import tokens_by_id, write_requests
from harness.namespaces import private_network
from harness.program import Job, errors_in
from harness.tiny_model import write_model


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    path = tmp_path_factory.mktemp("requests") / "in.jsonl"
    write_requests(path, 4, max_tokens=24, ignore_eos=True)
    return path


@pytest.fixture
def batch(requests, tiny_flags, tmp_path):
    files = ["--input", requests, "--output", tmp_path / "out.jsonl"]
    return ["batch", *files, *tiny_flags, "--device", "cpu", "--dtype", "fp32"]


@pytest.fixture
def one_rank_tokens(gorgon, batch, tmp_path):
    gorgon.run(*batch, "--drafter", "none", "--output", tmp_path / "plain.jsonl")
    return tokens_by_id(tmp_path / "plain.jsonl")


@pytest.mark.parametrize("ranks", [1, 2, 4, 9])
def test_any_rank_count_gives_the_same_tokens(gorgon, batch, one_rank_tokens, tmp_path, ranks):
    assert gorgon.json(*batch, "--fixed-tree", ranks=ranks)["succeeded"] == 4
    assert tokens_by_id(tmp_path / "out.jsonl") == one_rank_tokens


def test_ranks_joined_only_by_tcp_give_the_same_tokens(gorgon, batch, one_rank_tokens, tmp_path):
    with private_network() as first, private_network() as second:
        first.run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second.pid)
        for network, address in [(first, "10.77.0.1/24"), (second, "10.77.0.2/24")]:
            network.run("ip", "address", "add", address, "dev", "wire")
            network.run("ip", "link", "set", "wire", "up")
        login = tmp_path / "login"
        login.write_text(
            f'#!/bin/sh\nshift\nexec {" ".join(second.enter)} unshare --uts sh -c "hostname second; $*"\n'
        )
        login.chmod(0o755)
        mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-H", "10.77.0.1:1,10.77.0.2:2"]
        settings = ["--mca", "plm_rsh_agent", login, "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
        with Job([*first.enter, *mpirun, *settings, gorgon.path, *batch]) as job:
            assert job.wait() == 0, job.stderr
        assert int(second.run("awk", "/wire/ {print $2}", "/proc/net/dev")) > 100_000
    assert tokens_by_id(tmp_path / "out.jsonl") == one_rank_tokens


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (None, ["--max-seq-len", "many"], "--max-seq-len: 'many' is not a whole number"),
        (3, ["--no-such-flag"], "unknown argument '--no-such-flag'"),
        (3, ["--model", "/no/such/model"], "/no/such/model"),
        (3, ["--tokenizer", "/no/such/tokenizer"], "/no/such/tokenizer"),
        (3, ["--device", "cuda"], "--device cuda needs a GPU: --dtype fp32"),
        (3, ["--medusa-choices", "[[0, 0, 0, 0, 0]]"], "[0,0,0,0,0]"),
        (None, ["--heads", "", "--drafter", "medusa"], "no Medusa heads"),
    ],
)
def test_a_bad_flag_gives_one_message(gorgon, batch, ranks, flags, message):
    [error] = errors_in(gorgon.run(*batch, *flags, ranks=ranks, expect=2).stderr)
    assert message.replace(" ", "") in error.replace(" ", "")


def test_tasks_that_mpi_does_not_join_are_refused(gorgon, batch):
    [error] = errors_in(gorgon.run(*batch, env={"PMI_RANK": "0", "PMI_SIZE": "4"}, expect=2).stderr)
    assert "started 4 tasks, but MPI sees only one" in error


def run_with_second_rank(gorgon, batch, *flags):
    command = [*gorgon.command(*batch, ranks=1), ":", "-np", 1, *gorgon.command(*batch, *flags)]
    with Job(command) as job:
        return job.wait(), errors_in(job.stderr)


def test_ranks_must_load_the_same_model(gorgon, batch, tiny_model, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    for flags, difference in [
        (["--model", other], "model"),
        (["--heads", other / "heads"], "set of heads"),
        (["--max-seq-len", 100], "set of engine flags"),
    ]:
        message = f"rank 1: it has a different {difference} than rank 0"
        assert run_with_second_rank(gorgon, batch, *flags) == (2, [message])
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert run_with_second_rank(gorgon, batch, "--model", copy) == (0, [])


def test_a_cut_checkpoint_gives_one_message(gorgon, batch, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "cut")
    os.truncate(model / "model.safetensors", 100_000)
    [error] = errors_in(gorgon.run(*batch, "--model", model, ranks=3, expect=2).stderr)
    assert "model.safetensors" in error


def test_a_model_without_heads_drafts_from_ngrams(gorgon, batch):
    assert "n-grams" in gorgon.run(*batch, "--heads", "").stderr


def test_idle_ranks_sleep(gorgon, tiny_flags):
    def cpu_seconds(pid):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    with gorgon.serve(*tiny_flags, ranks=2) as server:
        ranks = [server.rank_pid(0), server.rank_pid(1)]
        time.sleep(0.3)
        before = sum(map(cpu_seconds, ranks))
        time.sleep(2)
        assert sum(map(cpu_seconds, ranks)) - before < 0.4

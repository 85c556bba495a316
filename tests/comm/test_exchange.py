"""The ranks' exchange: its start-up test and `check` anywhere, and peer memory on GPUs."""

import json

import pytest

from harness.program import DEVICE, Program, errors_in

on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="peer memory needs GPUs")
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about the CPU")
NAME = "peer" if DEVICE == "cuda" else "mpi"


@pytest.fixture(scope="module")
def job(build_dir):
    return lambda *flags, ranks: Program(build_dir / "exchange_job").json(
        "--device", DEVICE, *flags, ranks=ranks
    )


def assert_faults_make_all_fall_back(report, ranks):
    assert report["exchange"] == NAME
    assert report["sound"] == ["peer "] * ranks
    failed = "fallback it failed the start-up test on rank 1: "
    assert report["bad_sum"] == [failed + "its sum of 67 rows is wrong"] * ranks
    assert report["bad_gather"] == [failed + "what it got from rank 0 is wrong"] * ranks


@on_cpu
def test_a_planted_fault_makes_every_rank_fall_back(job):
    assert_faults_make_all_fall_back(job("--width", 208, ranks=3), 3)


@on_gpu
@pytest.mark.parametrize(("ranks", "width", "exchanges"), [(8, 8192, 100_000), (3, 576, 20_000)])
def test_a_soak_has_no_wrong_bit_and_an_absent_rank_is_named(job, ranks, width, exchanges):
    report = job("--width", width, "--exchanges", exchanges, "--absent-rank", 2, ranks=ranks)
    assert_faults_make_all_fall_back(report, ranks)
    assert report["wrong_words"] == ["0"] * ranks and report["after_a_mismatch"] > 0
    assert set(report["absence"]) == {"", "rank 2 has not answered in an exchange for 0.5 s"}


def test_check_reports_every_rank(gorgon):
    report = gorgon.json("check", "--device", DEVICE, "--hidden-size", 256, ranks=3)
    assert (report["ok"], report["ranks"], report["exchange"]) == (True, 3, NAME)
    assert [rank["rank"] for rank in report["placement"]] == [0, 1, 2]
    assert "MPI" in report["versions"]["mpi"]
    assert [time["rows"] for time in report["sum_and_norm"] if time["microseconds"] > 0] == [
        1,
        16,
        64,
        256,
        2048,
    ]
    assert all(problem["advice"] for problem in report["problems"])


@on_cpu
def test_check_names_what_stops_a_job(gorgon):
    result = gorgon.run("check", "--device", "cpu", "--exchange", "peer", "--json", ranks=2, expect=1)
    report = json.loads(result.stdout)
    assert not report["ok"] and "--exchange is for GPUs" in report["problems"][-1]["problem"]
    assert "can run a model" in gorgon.run("check", "--device", "cpu").stdout


@on_cpu
def test_the_log_names_the_exchange(gorgon, tiny_flags):
    request = ["generate", *tiny_flags, "--prompt", "a", "--max-tokens", 1]
    assert "exchange mpi" in gorgon.run(*request, ranks=2).stderr
    [error] = errors_in(gorgon.run(*request, "--exchange", "nccl", ranks=2, expect=2).stderr)
    assert "--exchange is for GPUs" in error

"""Plans and device faults, with runners that stand in for a GPU."""

import pytest

from harness.program import Program, errors_in


@pytest.fixture(scope="module")
def job(build_dir):
    return Program(build_dir / "stand_in_job")


def test_plans_of_any_size_reach_every_rank(job):
    sizes = [0, *range(190, 260), 300_000, 1]
    output = job.run("--plan-tokens", *sizes, ranks=5).stdout
    assert output.splitlines() == [f"{sum(sum(range(size)) for size in sizes)} 0"] * 5


@pytest.mark.parametrize(
    ("ranks", "faulty_rank", "fault", "message"),
    [
        (3, 0, "error", "the device fell off the bus"),
        (3, 2, "error", "rank 2: the device fell off the bus"),
        (None, 0, "hang", "a step has taken over 3 s (--step-timeout 3)"),
        (2, 0, "hang", "a step has taken over 3 s (--step-timeout 3)"),
    ],
)
def test_a_device_fault_ends_the_job_though_no_further_plan_comes(job, ranks, faulty_rank, fault, message):
    flags = ["--fault", fault, "--faulty-rank", faulty_rank, "--step-timeout", 3]
    result = job.run(*flags, "--plan-tokens", 1, "--idle-seconds", 3600, ranks=ranks, expect=1)
    assert errors_in(result.stderr) == [message]

"""Downloads from a mock hub, and the cache that we share with huggingface_hub."""

import fcntl
import json
import os
import random
import re
import select
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import REPOSITORY, MockHub, hash_of

from harness.batch_files import write_requests
from harness.clients import fetch
from harness.program import BUILD_DIR, wait_until
from harness.text_tool import ask, refusal, run_tool

WEIGHTS = "model.safetensors"
FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "tokenizer.model": b"not needed beside tokenizer.json",
    WEIGHTS: random.Random(0).randbytes(40_000),
    "pytorch_model.bin": b"the same weights again",
    "consolidated.safetensors": b"and again",
    "training_args.bin": b"no weights",
    "README.md": b"",
}
WANTED = ["config.json", WEIGHTS, "tokenizer.json"]
ALL = [{"name": REPOSITORY}]


@pytest.fixture
def hub(tmp_path):
    mock = MockHub(dict(FILES))
    mock.cache = tmp_path / "home" / "hub"
    # Nothing of the user's own: no token, cache or proxy.
    mock.env = {"HOME": str(tmp_path), "HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": mock.front.url + "/"}
    mock.env |= {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    mock.env |= {"HF_HUB_ETAG_TIMEOUT": "1500000000000", "HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    yield mock
    mock.close()


def resolve(hub, name=REPOSITORY, files="all", **variables):
    [answer] = ask(["resolve"], [{"name": name, "files": files}], hub.env | variables)
    return Path(answer["folder"])


def job_env(hub):
    """A job also gets the variables of this process."""
    unset = dict.fromkeys(["HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"], "")
    return hub.env | unset | {"HF_HUB_CACHE": str(hub.cache), "no_proxy": "127.0.0.1"}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_downloads_what_is_needed_once(hub):
    assert list(contents(resolve(hub, files="config"))) == ["config.json"]
    assert sorted(contents(resolve(hub, files="tokenizer"))) == ["config.json", "tokenizer.json"]
    assert contents(resolve(hub)) == contents(resolve(hub)) == {name: FILES[name] for name in WANTED}
    assert hub.downloaded() == WANTED


def test_older_formats_and_heads(hub):
    names = ["medusa_choices.json", "medusa_lm_head.pt", "pytorch_model-00001-of-00002.bin"]
    names += ["pytorch_model-00002-of-00002.bin", "pytorch_model.bin.index.json", "tokenizer.model"]
    hub.files = {name: name.encode() for name in [*names, "training_args.bin", "model/../../x.safetensors"]}
    assert sorted(contents(resolve(hub))) == names


def test_huggingface_hub_reads_our_cache(hub):
    folder = resolve(hub)
    path = huggingface_hub.hf_hub_download(REPOSITORY, WEIGHTS, cache_dir=hub.cache, local_files_only=True)
    assert Path(path) == folder / WEIGHTS
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert not scan.warnings
    assert [(repo.repo_id, repo.nb_files) for repo in scan.repos] == [(REPOSITORY, len(WANTED))]


def test_we_read_huggingface_hubs_cache(hub):
    for name in WANTED:
        huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=hub.cache, endpoint=hub.front.url, token=False
        )
    assert resolve(hub, HF_HUB_OFFLINE="1") == resolve(hub)
    assert hub.downloaded() == WANTED


def test_ranks_that_start_together_download_once(hub):
    with ThreadPoolExecutor(6) as pool:
        folders = set(pool.map(lambda _: resolve(hub), range(6)))
    assert [contents(folder)[WEIGHTS] for folder in folders] == [FILES[WEIGHTS]]
    assert hub.downloaded() == WANTED


def test_waits_for_huggingface_hubs_lock(hub):
    name = hash_of(WEIGHTS, FILES[WEIGHTS])
    lock = hub.cache / ".locks" / "models--org--model" / f"{name}.lock"
    lock.parent.mkdir(parents=True)
    with ThreadPoolExecutor(1) as pool, lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        folder = pool.submit(resolve, hub)
        wait_until(lambda: len(hub.downloads) >= 2 or folder.done(), "the small files")
        (hub.cache / "models--org--model" / "blobs" / name).write_bytes(FILES[WEIGHTS])
    assert contents(folder.result())[WEIGHTS] == FILES[WEIGHTS]
    assert WEIGHTS not in hub.downloaded()


def test_resumes_dropped_connections(hub):
    hub.cut_at = lambda name, start: 7_000
    assert contents(resolve(hub))[WEIGHTS] == FILES[WEIGHTS]
    assert [start for name, start in hub.downloads if name == WEIGHTS] == list(range(0, 40_000, 7_000))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_resumes_in_a_later_run(hub, honours_ranges):
    resolve(hub, files="tokenizer")
    hub.cut_at = lambda name, start: 0 if start else 30_000
    failed = run_tool(["resolve"], ALL, hub.env)
    assert failed.returncode == 1
    assert "running again resumes" in failed.stderr
    assert f"{WEIGHTS} is not in the cache" in refusal(["resolve"], ALL, hub.env | {"HF_HUB_OFFLINE": "1"})

    hub.cut_at, hub.honours_ranges = lambda name, start: None, honours_ranges
    assert contents(resolve(hub))[WEIGHTS] == FILES[WEIGHTS]
    assert hub.downloads[-1] == (WEIGHTS, 30_000 if honours_ranges else 0)


def test_a_corrupt_download_never_enters_the_cache(hub):
    hub.spoil = lambda name, body: body[::-1] if name == WEIGHTS else body
    failed = run_tool(["resolve"], ALL, hub.env)
    assert failed.returncode == 1
    assert "hash is wrong" in failed.stderr
    hub.spoil = lambda name, body: body
    assert contents(resolve(hub))[WEIGHTS] == FILES[WEIGHTS]


def test_gives_up_on_a_silent_connection(hub):
    resolve(hub, files="tokenizer")
    retried = threading.Event()

    def stall_once(name, body):
        if hub.downloaded().count(WEIGHTS) > 1:
            retried.set()
        retried.wait()
        return body

    hub.spoil = stall_once
    assert contents(resolve(hub, HF_HUB_DOWNLOAD_TIMEOUT="1"))[WEIGHTS] == FILES[WEIGHTS]
    assert retried.is_set()


def test_works_from_the_cache_without_the_hub(hub):
    assert "HF_HUB_OFFLINE" in refusal(["resolve"], ALL, hub.env | {"HF_HUB_OFFLINE": "true"})
    assert hub.requests == 0
    folder = resolve(hub)
    hub.status = 503
    assert resolve(hub) == folder
    hub.requests = 0
    assert resolve(hub, HF_HUB_OFFLINE="1") == resolve(hub, f"{REPOSITORY}@{hub.commit}") == folder
    assert hub.requests == 0


@pytest.mark.parametrize("route", ["/revision/", "/tree/", WEIGHTS])
def test_a_hub_in_trouble_is_asked_again_when_it_says(hub, route):
    times, troubles = [], [(429, {"Retry-After": 1}), (500, {})]

    def trouble(path):
        if route not in path:
            return None
        times.append(time.monotonic())
        return troubles.pop(0) if troubles else None

    hub.trouble = trouble
    assert contents(resolve(hub))[WEIGHTS] == FILES[WEIGHTS]
    assert len(times) == 3 and times[1] - times[0] >= 1


def test_a_gated_model_comes_from_the_cache_if_all_of_it_is_there(hub):
    def download(name):
        huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=hub.cache, endpoint=hub.front.url, token=False
        )

    download("config.json")
    download("tokenizer.json")
    hub.gated = True
    assert "HF_TOKEN" in refusal(["resolve"], ALL, hub.env)
    hub.gated = False
    download(WEIGHTS)
    hub.gated = True
    folder = resolve(hub)
    hub.commit = "b" * 40
    assert resolve(hub) == folder and contents(folder)[WEIGHTS] == FILES[WEIGHTS]


def test_downloads_agree_where_everybody_gets_the_lock(hub):
    hub.files[WEIGHTS] = random.Random(1).randbytes(8_000_000)
    all_asking = threading.Barrier(4, timeout=60)

    def answer_together(name, body):
        if name == WEIGHTS and hub.downloaded().count(WEIGHTS) <= all_asking.parties:
            all_asking.wait()
        return body

    resolve(hub, files="tokenizer")
    hub.spoil = answer_together
    with ThreadPoolExecutor(all_asking.parties) as pool:
        folders = []
        for count in range(1, all_asking.parties + 1):
            folders.append(pool.submit(resolve, hub))
            wait_until(lambda count=count: hub.downloaded().count(WEIGHTS) >= count, "one more download")
            for lock in hub.cache.glob(".locks/*/*"):  # The next process locks a new file.
                lock.unlink()
    assert all(contents(folder.result())[WEIGHTS] == hub.files[WEIGHTS] for folder in folders)
    assert hub.downloaded().count(WEIGHTS) == all_asking.parties
    assert not list(hub.cache.glob("*/blobs/*.incomplete"))


@pytest.mark.parametrize(
    ("command", "ranks", "target", "stop", "exit_code"),
    [
        ("serve", None, 0, signal.SIGTERM, 0),
        ("serve", 2, 1, signal.SIGUSR1, 0),
        ("batch", None, 0, signal.SIGUSR1, 75),
        ("batch", 2, 0, signal.SIGTERM, 75),
        ("train-heads", None, 0, signal.SIGUSR1, 75),
    ],
)
def test_a_signal_ends_a_job_that_is_still_downloading(
    hub, gorgon, tmp_path, command, ranks, target, stop, exit_code
):
    released = threading.Event()
    hub.spoil = lambda name, body: body if name != WEIGHTS or released.wait() else b""
    write_requests(tmp_path / "in", 3)
    flags = {
        "serve": ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"],
        "batch": ["--input", tmp_path / "in", "--output", tmp_path / "out", "--json"],
        "train-heads": ["--output", tmp_path / "heads"],
    }[command]
    with gorgon.start(command, "--model", REPOSITORY, *flags, ranks=ranks, env=job_env(hub)) as job:
        try:
            job.wait_until(lambda: WEIGHTS in hub.downloaded(), "it was downloading")
            if command == "serve":
                health = fetch(re.search(r"HTTP on (\S+)", job.stderr)[1], "/health")
                assert health.status == 503 and "loading" in health.text
            os.kill(job.rank_pid(target), stop)
            assert job.wait() == exit_code, job.stderr
            assert command != "batch" or json.loads(job.stdout.splitlines()[0])["remaining"] == 3
        finally:
            released.set()


def test_revisions_share_unchanged_files(hub):
    first = resolve(hub)
    hub.commit, hub.files["config.json"] = "b" * 40, b"{ }"
    second = resolve(hub, f"{REPOSITORY}@refs/pr/1")
    assert resolve(hub, HF_HUB_OFFLINE="1") == first != second
    assert resolve(hub) == resolve(hub, HF_HUB_OFFLINE="1") == second
    assert hub.downloaded() == ["config.json", *WANTED]


def test_tokens(hub, tmp_path):
    hub.token = "made-up"
    assert "HF_TOKEN" in refusal(["resolve"], ALL, hub.env)
    resolve(hub, HF_TOKEN=hub.token)
    (tmp_path / "home" / "token").write_text(hub.token + "\n")
    assert resolve(hub, HF_HUB_CACHE="~/other").is_relative_to(tmp_path / "other")
    assert not hub.storage_saw_token


def test_shows_a_bar_on_a_terminal(hub):
    def answer_late(name, body):
        time.sleep(0.25)  # Work that ends sooner prints nothing.
        return body

    hub.spoil = answer_late
    screen, terminal = os.openpty()
    question = json.dumps(ALL[0]).encode()
    subprocess.run(
        [BUILD_DIR / "text_tool", "resolve"], input=question, stderr=terminal, env=hub.env, check=True
    )
    shown = b""
    while b"100%" not in shown and select.select([screen], [], [], 10)[0]:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"\rdownloading: [####################] 100% of 40.0 kB" in shown


def test_names(hub, tmp_path):
    assert resolve(hub, str(tmp_path)) == tmp_path
    for name in ["model", "./model", "/no/such", "a/b/c", "../up", "org/model@../..", "org/a b", ""]:
        assert "neither a folder nor a hub name" in refusal(["resolve"], [{"name": name}], hub.env)
    assert hub.requests == 0
    assert "org/typo: is not a folder" in refusal(["resolve"], [{"name": "org/typo"}], hub.env)
    assert "HF_HUB_ETAG_TIMEOUT" in refusal(["resolve"], ALL, hub.env | {"HF_HUB_ETAG_TIMEOUT": "soon"})


def test_three_ranks_run_a_model_by_name(hub, gorgon, tiny_model, tmp_path):
    hub.files = {file.name: file.read_bytes() for file in tiny_model.iterdir() if file.is_file()}
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"text": "Hello there"}))
    env = job_env(hub)
    flags = ["--model", REPOSITORY, "--device", "cpu", "--threads", 1]
    assert gorgon.json("eval", "perplexity", "--data", data, *flags, ranks=3, env=env)["scored_tokens"] == 10
    assert hub.downloaded() == sorted(hub.files)

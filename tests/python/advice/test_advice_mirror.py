"""The advice on reaching a mirror works when it is followed once."""

import re
import signal
import subprocess
import threading
import warnings

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import _registry

import waypost
from support import start_python, steps
from support.advice import error_of
from support.ranks import on_ranks
from waypost import Run, UsageError, distributed
from waypost._mirror import calls

pytestmark = pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(calls, "PAUSES_S", (0, 0))


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def hold_up_listings(monkeypatch, pause):
    usual = LocalFileSystem.ls

    def ls(*args, **options):
        pause()
        return usual(*args, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", ls)


def test_a_slow_store_is_read_once_it_has_more_seconds(folder, mirror, monkeypatch):
    def latest():
        return waypost.open(f"file://{mirror}").latest.step

    with Run(folder, mirror=mirror) as run:
        run.save(1)
    answered = threading.Event()
    hold_up_listings(monkeypatch, lambda: answered.wait(60))
    monkeypatch.setenv("WAYPOST_URL_TIMEOUT", "0.05")
    message = error_of(TimeoutError, "if the store is only slow", latest)
    monkeypatch.setenv(re.search(r"set (\w+) to more seconds", message)[1], "60")
    threading.Timer(0.6, answered.set).start()
    assert latest() == 1


def test_a_close_that_timed_out_ends_when_it_is_repeated(folder, mirror, monkeypatch):
    answered = threading.Event()
    run = Run(folder, mirror=mirror)
    hold_up_listings(monkeypatch, lambda: answered.wait(60))
    run.save(1, wait=True)
    error_of(TimeoutError, "the uploads go on, so close again", run.close, 0.05)
    answered.set()
    run.close()
    assert steps(waypost.open(mirror)) == [1]


def test_an_upload_that_was_interrupted_at_the_exit_is_made_by_opening_and_closing(folder, mirror):
    code = """
        import sys, threading, waypost
        from fsspec.implementations.local import LocalFileSystem

        def hang(*args, **options):
            threading.main_thread().join()
            print("waiting", flush=True)
            threading.Event().wait()

        run = waypost.Run(sys.argv[1], mirror=sys.argv[2])
        LocalFileSystem.ls = hang
        run.save(1, wait=True)
    """
    with start_python(code, folder, mirror, stderr=subprocess.STDOUT) as job:
        try:
            assert job.stdout.readline() == "waiting\n"
            job.send_signal(signal.SIGINT)
            printed, _ = job.communicate(timeout=60)
        finally:
            job.kill()
    assert job.returncode == 1 and "open the run with the same arguments, and close it" in printed
    assert not list(mirror.glob("step-*"))
    Run(folder, mirror=mirror).close()
    assert steps(waypost.open(mirror)) == [1]


def test_ranks_upload_their_own_files_once_each_can_reach_the_mirror(folder, tmp_path, mirror):
    def train(place):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with distributed.Run(folder, mirror=place) as run:
                run.track(weights={name: torch.ones(9) for name in "ab"})
                run.resume()
                run.save(run.step + 1)
        return "".join(str(each.message) for each in caught)

    def job(rank):
        return train(tmp_path / "unmounted" / "mirror" if rank else mirror), train(mirror)

    (before, after), _ = on_ranks(2, job)
    assert "See that each rank is running and can reach the mirror" in before and after == ""
    assert steps(waypost.open(mirror)) == [1, 2]


class Guarded(LocalFileSystem):
    """A store that takes a key as fsspec's clients do, and refuses every listing without it."""

    protocol = "guarded"

    def __init__(self, key=None, **options):
        super().__init__(**options)
        self.key = key

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("guarded://"))

    def ls(self, *args, **options):
        if self.key != "dummy-key":
            raise PermissionError("wrong key")
        return super().ls(*args, **options)


@pytest.mark.parametrize("place", ["in the environment", "in fsspec's configuration"])
def test_credentials_are_found_in_each_place_that_is_advised(
    folder, tmp_path, mirror, monkeypatch, place
):
    monkeypatch.setitem(_registry, "guarded", Guarded)
    monkeypatch.setitem(fsspec.config.conf, "guarded", {})
    url = f"guarded://{mirror}"
    error_of(UsageError, place, Run, folder, mirror=f"{url}?key=dummy-key")
    with Run(folder, mirror=url) as run:
        error_of(OSError, "Check the URL, the credentials", run.resume)
    if "environment" in place:
        monkeypatch.setenv("FSSPEC_GUARDED_KEY", "dummy-key")
        fsspec.config.set_conf_env(fsspec.config.conf)  # As its import does in a new process.
    else:
        fsspec.config.conf["guarded"]["key"] = "dummy-key"
    with Run(folder, mirror=url) as run:
        run.save(1)
    with Run(tmp_path / "elsewhere", mirror=url) as run:
        assert run.resume().step == 1

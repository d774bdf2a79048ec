"""A mirror of a run with many saves gets only the journal's new lines, and loses none."""

import json
import shutil
import zlib

import pytest

import waypost
from support import cli, steps
from support.harms import flipped, journal_events, parse_line
from waypost import Best, Last
from waypost._mirror.bucket import Bucket

SAVES = 1000
KEEP = [Last(1), Best(1, "loss", "min")]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def old_run(folder, store):
    """A mirrored run after `SAVES` saves, of which most exist only as lines of the journal."""
    with waypost.Run(folder, keep=KEEP) as run:
        run.save(1, {"loss": 1})
    (event,) = journal_events(folder)
    with (folder / ".waypost/journal").open("a") as journal:
        for number in range(2, SAVES):
            event["saved"].update(commit=number, step=number, name=f"step-{number:08d}.pt")
            text = json.dumps(event)
            journal.write(f"{zlib.crc32(text.encode()):08x} {text}\n")
    with waypost.Run(folder, keep=KEEP, mirror=store) as run:
        run.save(SAVES)
    return folder


def train(folder, store, count):
    """Saves and reports `count` times, and has the mirror catch up after each."""
    with waypost.Run(folder, keep=KEEP, mirror=store) as run:
        run.resume()
        for step in range(run.step + 1, run.step + 1 + count):
            run.save(step, wait=True)
            run.report(step, {"loss": 9})
            run.report(step, {"loss": 1 / step})
            run._mirror.drain(None)


def history(place):
    return [(each.step, each.metrics) for each in waypost.open(place).history]


def additions(store):
    return sorted((store / ".waypost/additions").iterdir())


def test_the_journal_goes_up_in_few_small_pieces(old_run, store, monkeypatch):
    written, write = [], Bucket.write
    monkeypatch.setattr(
        Bucket, "write", lambda self, key, data: (written.append(data), write(self, key, data))
    )
    train(old_run, store, 20)
    assert sum(map(len, written)) < (old_run / ".waypost/journal").stat().st_size / 4
    assert 1 <= len(additions(store)) <= 6
    assert history(f"file://{store}") == history(old_run) and len(history(old_run)) == SAVES + 20


def test_the_run_goes_on_from_the_mirror_and_from_a_download_of_it(old_run, store, tmp_path):
    train(old_run, store, 3)
    shutil.copytree(store, tmp_path / "download")
    train(tmp_path / "download", tmp_path / "second store", 3)
    train(tmp_path / "next machine", store, 3)
    train(old_run, store, 0)
    for place in (old_run, store, tmp_path / "download", tmp_path / "second store"):
        assert history(place) == history(tmp_path / "next machine")
    assert steps(waypost.open(store)) == [SAVES + 6]


def test_a_mirror_with_additions_is_marked_so_that_release_0_1_refuses_it(old_run, store):
    assert max(event["version"] for event in journal_events(store)) == 2
    assert max(event["version"] for event in journal_events(old_run)) == 1


def test_pieces_that_were_never_removed_change_nothing(old_run, store, monkeypatch):
    remove = Bucket.remove
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "remove", lambda self, key: "additions" in key or remove(self, key))
        train(old_run, store, 6)
    assert len(additions(store)) >= 6 and history(store) == history(old_run)
    train(old_run, store, 1)
    assert len(additions(store)) <= 4 and history(store) == history(old_run)


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_the_folder_mends_an_addition_in_the_mirror(old_run, store, harm):
    train(old_run, store, 3)
    first = additions(store)[0]
    if harm == "deleted":
        first.unlink()
    else:
        first.write_bytes(flipped(first.read_bytes(), 20))
        assert "journal" in cli("verify", store, status=1).stdout
    train(old_run, store, 0)
    lines = [line for each in additions(store) for line in each.read_bytes().splitlines()]
    assert all(map(parse_line, lines)) and history(store) == history(old_run)

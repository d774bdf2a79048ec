"""What a mirror keeps and gives back, with a folder behind a file URL as the store."""

import errno
import functools
import http.server
import os
import pickle
import shutil
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import waypost
from support import cli_json, flip, names, run_python, steps
from waypost import Best, Every, Last, _core
from waypost._codec.encode import encoded
from waypost._mirror import Mirror, bucket, calls, disks

pytestmark = pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(calls, "PAUSES_S", (0, 0))


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def url(store):
    return f"file://{store}"


@pytest.fixture
def machine(tmp_path, url):
    """Opens the run on the machine of that name."""
    return lambda name, keep=None: waypost.Run(tmp_path / name, keep=keep, mirror=url)


def save(run, *numbers, **metrics):
    for step in numbers:
        run.save(step, metrics, {"weights": np.full(5000, 7, np.uint8)}, wait=True)


def damage(path):
    flip(path, path.read_bytes().index(b"\7" * 5000))


def file(step):
    return f"step-{step:08d}.pt"


def test_a_job_that_moves_at_every_save_keeps_what_one_folder_would(tmp_path, machine, url):
    keep = [Last(1), Best(2, "loss", "min"), Every(4)]
    losses = np.random.default_rng(0).random(10)
    with waypost.Run(tmp_path / "plain", keep=keep) as plain:
        for step, loss in enumerate(losses, 1):
            with machine(f"machine {step % 3}", keep) as run:
                run.resume()
                assert run.step == step - 1
                assert run.is_best({"loss": loss}) == plain.is_best({"loss": loss})
                save(run, step, loss=loss)
            save(plain, step, loss=loss)
            assert steps(waypost.open(url)) == steps(plain)
    assert [each.commit for each in waypost.open(url).history] == list(range(1, 11))


def test_pins_and_late_metrics_reach_the_mirror_and_the_next_machine(machine, url):
    keep = [Last(1), Best(1, "loss", "min")]
    with machine("a", keep) as run:
        save(run, 1, loss=0.5)
        run.pin(1)
        save(run, 2, loss=0.6)
        run.report(2, {"loss": 0.1})
        save(run, 3, loss=0.4)
    with machine("b", keep) as run:
        run.resume()
        save(run, 4, loss=0.3)
        assert run.best.step == 2
    assert steps(waypost.open(url)) == [1, 2, 4]
    with machine("a", keep) as run:
        run.resume()
        run.unpin(1)
        save(run, 5, loss=0.3)
    assert steps(waypost.open(url)) == [2, 5]


def test_close_reports_only_late_metrics_that_did_not_reach_the_mirror(machine, url, monkeypatch):
    with machine("a") as run:
        save(run, 1, 2)
        run.report(1, {"loss": float("nan")})

    def refuse(*args):
        raise OSError(errno.EIO, "cut off")

    with monkeypatch.context() as patch:
        patch.setattr(bucket.Bucket, "write", refuse)
        lacking = "not uploaded to the mirror: 'the late metrics of step 2', safe"
        with pytest.raises(OSError, match=lacking), machine("a") as run:
            run.report(2, {"loss": 0.5})
    machine("a").close()
    assert waypost.open(url).latest.metrics == {"loss": 0.5}


def test_an_old_unpin_does_not_undo_a_later_pin_from_another_machine(machine, url):
    with machine("a", [Last(1)]) as run:
        save(run, 1)
        run.pin(1)
    with machine("a", [Last(1)]) as run:
        run.unpin(1)
    with machine("b", [Last(1)]) as run:
        run.pin(run.resume())
    with machine("a", [Last(1)]) as run:
        assert run.resume().pinned
        save(run, 2)
    assert steps(waypost.open(url)) == [1, 2]
    with machine("a", [Last(1)]) as run:
        run.resume()
        run.unpin(1)
        save(run, 3)
    assert steps(waypost.open(url)) == [3]


def test_a_mirror_whose_checkpoints_have_expired_is_no_silent_new_run(machine, store):
    with machine("a") as run:
        save(run, 7)
    (store / file(7)).unlink()
    with machine("b") as run, pytest.warns(UserWarning, match="up to step 7: all its checkpoints"):
        assert run.resume() is None


@pytest.mark.parametrize("spoil", [damage, lambda path: os.truncate(path, 0)])
def test_resume_passes_over_damage_in_the_mirror_and_reuses_no_name(machine, store, url, spoil):
    with machine("a") as run:
        save(run, 1, 2)
    spoil(store / file(2))
    spoiled = (store / file(2)).read_bytes()
    with machine("b") as run:
        with pytest.warns(UserWarning, match="passing over damaged .* mirror"):
            assert run.resume().step == 1
        save(run, 2)
    latest = waypost.open(url).latest
    assert (latest.path.name, latest.commit) == ("step-00000002-2.pt", 3)
    assert (store / file(2)).read_bytes() == spoiled


def test_a_mirror_with_nothing_sound_is_no_new_run(machine, store, tmp_path):
    with machine("a") as run:
        save(run, 1)
    damage(store / file(1))
    with machine("b") as run, pytest.raises(waypost.DamagedError, match=file(1)):
        run.resume()
    assert names(tmp_path / "b") == []


def test_the_mirror_mends_the_folder_and_the_folder_the_mirror(machine, store, tmp_path):
    with machine("a") as run:
        save(run, 1, 2)
    damage(tmp_path / "a" / file(2))
    os.truncate(store / file(1), 3000)
    with machine("a") as run, pytest.warns(UserWarning, match=r"\.replaced"):
        assert run.resume().step == 2
    assert waypost.verify(store / file(1)) and waypost.verify(tmp_path / "a" / file(2))


def test_nothing_is_retired_in_favour_of_a_damaged_survivor(machine, store):
    with machine("a", [Last(3)]) as run:
        save(run, 1, 2, 3)
    damage(store / file(2))
    with pytest.warns(UserWarning, match="is damaged"), machine("b", [Last(3)]) as run:
        run.resume()
        save(run, 4)
    assert names(store) == [file(step) for step in (1, 2, 3, 4)]


def test_a_damaged_checkpoint_is_not_uploaded(machine, store, tmp_path):
    with waypost.Run(tmp_path / "a") as run:
        save(run, 1, 2)
    damage(tmp_path / "a" / file(2))
    with pytest.warns(UserWarning, match="is not uploaded"):
        machine("a").close()
    assert names(store) == [file(1)]


def test_a_rewind_on_another_machine_wins_and_deletes_nothing(machine, url):
    with machine("a", [Last(3)]) as run:
        save(run, 1, 2, 3)
    with machine("b", [Last(3)]) as run:
        assert run.resume(1).step == 1
        save(run, 2)
    with machine("a", [Last(3)]) as run:
        assert run.resume().path.name == "step-00000002-2.pt"
    assert steps(waypost.open(url)) == [1, 2, 3, 2]


@pytest.mark.parametrize("shared_past", [False, True])
def test_two_histories_are_never_mixed(machine, store, tmp_path, shared_past):
    with machine("a", [Last(1)]) as run:
        save(run, 1)
    if shared_past:
        shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    with machine("a", [Last(1)]) as run:
        save(run, 2)
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    run = machine("b", [Last(1)])
    save(run, 5, 6, 7)
    with pytest.raises(waypost.MismatchError, match="resume in an empty folder"):
        run.resume()
    with pytest.raises(OSError, match=f"not uploaded to the mirror: '{file(7)}'.* separate ways"):
        run.close()
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before


def test_averaging_asks_for_local_files(machine, store):
    with machine("a") as run:
        save(run, 1, 2)
    with pytest.raises(waypost.UsageError, match="must be a path on this machine"):
        waypost.average(waypost.open(f"file://{store}").checkpoints)


def test_a_strangers_file_is_never_overwritten(machine, store, tmp_path):
    with waypost.Run(tmp_path / "a") as run:
        save(run, 1, 2)
    waypost.save({"mine": 1}, store / file(2))
    with pytest.raises(OSError, match=f"mirror: '{file(2)}', safe .* never overwritten"):
        machine("a").close()
    assert waypost.load(store / file(2)) == {"mine": 1} and waypost.verify(store / file(1))


def commit(folder, step, shape):
    """As a writer other than `Run` would."""
    if shape == "file":
        with waypost.Run(folder, keep=[Last(1)]) as run:
            save(run, step)
        return
    convention = _core.Convention("", None, False)
    writer = _core.CompatWriter.open(
        folder, "step-{step:08d}.pt", "", "", [_core.Last(1)], convention
    )
    writer.begin(_core.Draft(file(step), _core.Shape.DIRECTORY, step, {}), False)
    for member in ("rank-0", "rank-1"):
        with encoded(np.full(5000, 7, np.uint8)) as snapshot:
            writer.write(member, snapshot, "")
    writer.commit()
    writer.release()


def upload(place):
    mirror = Mirror(place / "run", place / "store")
    try:
        mirror.drain(None)
        mirror.close()
    finally:
        _core.take_warnings()


@pytest.mark.parametrize("shape", ["file", "folder"])
def test_a_failure_at_any_call_leaves_a_sound_mirror_that_catches_up(tmp_path, monkeypatch, shape):
    real, calls_left = calls.Caller.once, [0]

    def failing(caller, what, begin):
        calls_left[0] -= not what.startswith(("list", "read"))
        if calls_left[0] < 0:
            raise OSError(5, "cut off")
        return real(caller, what, begin)

    commit(tmp_path / "start/run", 1, shape)
    upload(tmp_path / "start")
    commit(tmp_path / "start/run", 2, shape)
    for count in range(100):
        place = shutil.copytree(tmp_path / "start", tmp_path / str(count), symlinks=True)
        calls_left[0] = count
        with monkeypatch.context() as patch:
            patch.setattr(calls.Caller, "once", failing)
            try:
                upload(place)
                assert waypost.open(place / "store").latest.step == 2
            except OSError as error:
                assert file(2) in str(error)
        left = waypost.open(place / "store").checkpoints
        assert [each.step for each in left] in ([1], [1, 2], [2])
        assert cli_json("verify", *(each.path for each in left))["ok"]
        commit(place / "run", 3, shape)
        upload(place)
        assert names(place / "store") == [file(3)]
        assert not any((place / "store" / bucket.INCOMING).iterdir())
        if calls_left[0] >= 0:
            break
    assert 8 < count < 99


def test_a_checkpoint_of_several_files_comes_back_whole_or_not_at_all(tmp_path, store):
    commit(tmp_path / "run", 1, "folder")
    upload(tmp_path)
    for name in ("whole", "refused"):
        (tmp_path / name / ".waypost").mkdir(parents=True)
    Mirror(tmp_path / "whole", store).fetch(_core.Which.LATEST)
    (found,) = cli_json("verify", tmp_path / "whole" / file(1))["files"]
    assert found["ok"] and found["checksummed"]
    damage(store / file(1) / "rank-1")
    with pytest.raises(waypost.DamagedError, match="rank-1"):
        Mirror(tmp_path / "refused", store).fetch(_core.Which.LATEST)
    assert names(tmp_path / "refused") == []


@pytest.mark.parametrize("reachable", [True, False])
def test_a_process_that_never_closes_still_uploads_or_fails(folder, store, reachable):
    if reachable:
        (store / "run").mkdir(parents=True)
    else:
        store.write_text("a file is in the way")
    code = "import sys, waypost; waypost.Run(sys.argv[1], mirror=sys.argv[2]).save(1)"
    done = run_python(code, folder, store / "run", status=0 if reachable else 1)
    assert steps(waypost.open(store / "run")) == [1] if reachable else file(1) in done.stderr


@pytest.mark.parametrize("below", ["demo", "runs/demo"])
def test_a_disk_that_is_not_mounted_is_no_empty_mirror_and_is_not_written_to(folder, store, below):
    store.mkdir()
    run = waypost.Run(folder, mirror=store / below)
    with pytest.raises(OSError, match="cannot tell whether .* not mounted"):
        run.resume()
    save(run, 1)
    with pytest.raises(OSError, match=f"not uploaded to the mirror: '{file(1)}'.* not mounted"):
        run.close()
    assert not any(store.iterdir())
    (store / below).mkdir(parents=True)
    waypost.Run(folder, mirror=store / below).close()
    assert steps(waypost.open(store / below)) == [1]


def test_an_empty_listing_is_believed_only_after_a_write(machine, store):
    store.touch()
    with machine("a") as run, pytest.raises(OSError, match="cannot tell whether"):
        run.resume()


@pytest.mark.parametrize("killed", [False, True])
def test_an_upload_that_filled_the_mirrors_disk_does_not_keep_it_full(folder, mount, killed):
    store = mount("tmpfs", "size=1m") / "demo"
    with waypost.Run(folder, keep=[Last(1)], mirror=store) as run:
        save(run, 1)
    with pytest.raises(OSError) as caught, waypost.Run(folder, keep=[Last(1)], mirror=store) as run:
        run.save(2, state={"large": np.ones(2 << 20, np.uint8)})
    assert caught.value.errno == errno.ENOSPC and steps(waypost.open(store)) == [1]
    assert not any((store / bucket.INCOMING).iterdir())
    if killed:
        (store / bucket.INCOMING / "left").write_bytes(bytes(shutil.disk_usage(store).free))
    with waypost.Run(folder, keep=[Last(1)], mirror=store) as run:
        save(run, 3)
    assert steps(waypost.open(store)) == [3]


@pytest.mark.parametrize("trouble", ["file fails", "file hangs", "folder fails"])
def test_nothing_is_retired_for_an_upload_that_was_not_synced(
    machine, store, tmp_path, monkeypatch, trouble
):
    with machine("a", [Last(1)]) as run:
        save(run, 1)
    release = threading.Event()

    def sync(path):
        if trouble == "folder fails":
            struck = os.path.isdir(path) and (store / file(2)).exists()
        else:
            struck = os.path.isfile(path) and os.path.getsize(path) > 5000
        if struck:
            release.wait(None if trouble == "file hangs" else 0)
            raise OSError(errno.EIO, "the sync failed")

    monkeypatch.setattr(disks, "sync", sync)
    monkeypatch.setattr(calls, "PAUSES_S", ())
    monkeypatch.setenv("WAYPOST_URL_TIMEOUT", "1" if trouble == "file hangs" else "60")
    try:
        with waypost.Run(tmp_path / "a", keep=[Last(1)]) as run:
            save(run, 2)
        with pytest.raises(OSError, match=file(2)):
            machine("a", [Last(1)]).close()
    finally:
        release.set()
    assert waypost.verify(store / file(1))


def test_close_reports_a_pin_that_did_not_reach_the_mirror(machine, monkeypatch):
    with machine("a") as run:
        save(run, 1)

    def refuse(*args):
        raise OSError(errno.EIO, "cut off")

    monkeypatch.setattr(bucket.Bucket, "write", refuse)
    with pytest.raises(OSError, match=r"not uploaded .*1\.pinned"), machine("a") as run:
        run.pin(1)


@pytest.mark.parametrize("way", ["counting anew", "after a failed resume"])
def test_lower_steps_retire_no_later_ones_that_only_the_mirror_has(machine, url, way):
    with machine("a", [Last(3)]) as run:
        save(run, 10)
    with machine("b", [Last(3)]) as run:
        run.resume()
        save(run, 20, 30, 40)
    if way == "counting anew":
        run = machine("c", [Last(3)])
        run.resume()
    else:
        with machine("a", [Last(3)]) as run, pytest.raises(ValueError, match="99"):
            run.resume(99)
        run = machine("a", [Last(3)])
    with run:
        save(run, 11, 12, 13)
    assert steps(waypost.open(url)) == [20, 30, 40, 11, 12, 13]


def test_what_a_failed_resume_has_fetched_is_not_saved_below(machine):
    for name, step in (("a", 10), ("b", 20)):
        with machine(name, [Last(1)]) as run:
            run.resume()
            save(run, step)
    with machine("a", [Last(1)]) as run:
        run.track(new=np.zeros(3))
        with pytest.raises(waypost.MismatchError):
            run.resume()
        with pytest.raises(ValueError, match="before step 20"):
            run.save(11)


def test_a_url_that_path_has_mangled_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        waypost.Run,
        functools.partial(waypost.save, {}),
        lambda url: waypost.Run("run", mirror=url),
    ):
        with pytest.raises(ValueError, match="as a string") as caught:
            call(Path("s3://me:hunter2@bucket/run"))
        assert "hunter" not in str(caught.value)
    assert not any(tmp_path.iterdir())


def test_a_mirror_is_never_read_through_a_cache(folder, url):
    with pytest.raises(ValueError, match="go stale"):
        waypost.Run(folder, mirror=f"simplecache::{url}")


def test_opening_the_folder_again_hands_the_mirror_over(machine, url):
    earlier = machine("a")
    save(earlier, 1)
    with machine("a") as run:
        save(run, 2)
        earlier.close()
    assert steps(waypost.open(url)) == [1, 2]


def test_fsspec_is_needed_only_for_urls(folder):
    code = """
        import sys, waypost
        with waypost.Run(sys.argv[1]) as run:
            run.save(1).wait().load(framework="numpy")
        assert "fsspec" not in sys.modules
        sys.modules["fsspec"] = None
        waypost.open("memory://run")
    """
    assert "pip install 'waypost[mirror]'" in run_python(code, folder, status=1).stderr


def test_a_url_can_be_opened_loaded_and_started_from(machine, store, url, tmp_path):
    with machine("a", [Best(2, "loss", "min")]) as run:
        save(run, 1, loss=0.1)
        save(run, 2, loss=0.2)
    view = waypost.open(url)
    assert (view.path, view.best.path, view.worst.step) == (url, f"{url}/{file(1)}", 2)
    assert file(2) in view._repr_html_()
    assert waypost.load(view.latest, mmap=True)["weights"][0] == 7
    with pytest.raises(ValueError, match="can only be read"):
        view.pin(1)
    with pytest.raises(FileNotFoundError):
        waypost.open(url + "-absent")
    damage(store / file(1))
    with pytest.raises(waypost.DamagedError, match=f"{url}/{file(1)}"):
        view.best.load()

    import torch

    trained, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    waypost.save(trained.state_dict(), store / "weights.pt")
    with waypost.Run(tmp_path / "new") as run:
        run.track(model=fresh)
        run.resume(init=f"{url}/weights.pt")
    assert torch.equal(fresh.weight, trained.weight)


def test_credentials_in_a_url_are_used_and_never_shown(tmp_path):
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            seen.append((self.path, self.headers["Authorization"]))

    waypost.save({"step": 1}, tmp_path / "file.pt")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        good, bad = (f"http://me:hunter2@{host}/{n}?sig=hunter3" for n in ("file.pt", "absent"))
        assert waypost.load(good) == {"step": 1}
        assert seen[0][0].endswith("hunter3") and seen[0][1].startswith("Basic")
        in_place_of_a_bucket, unknown = "s3://me:hunter/2@runs/a", "nonsense://me:hunter?2@runs/a"
        for call, target in [
            (waypost.load, bad),
            (waypost.open, bad),
            (waypost.verify, bad),
            (waypost.Run, bad),
            (functools.partial(waypost.save, {}), bad),
            (lambda url: waypost.Run(tmp_path / "run", mirror=url), bad),
            (lambda url: waypost.Run(tmp_path / "run", mirror=url), in_place_of_a_bucket),
            (lambda url: waypost.Run(tmp_path / "run", mirror=url), unknown),
        ]:
            with pytest.raises((OSError, ValueError)) as caught:
                call(target)
            assert "hunter" not in "".join(traceback.format_exception(caught.value))
        server.shutdown()
    assert not (tmp_path / "run").exists()
    assert b"hunter" not in pickle.dumps(waypost._urls.Url(good) / "name")


def test_the_folder_cannot_be_its_own_mirror(folder):
    with pytest.raises(ValueError, match="own folder"):
        waypost.Run(folder, mirror=f"file://{folder}")

"""Ways in which people have lost checkpoints or resumed wrongly, each played from end to end."""

import contextlib
import copy
import fcntl
import os
import shutil
import signal
import struct
import threading

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from support import assert_same, cli, cli_json, names, rezip, save_losses, steps
from support.faults import child
from support.jobs import leftovers
from waypost import Best, DamagedError, Last, Run


@contextlib.contextmanager
def held_writer(folder):
    """No commit can end while the run's short lock is held."""
    with open(folder / ".waypost" / "locks", "r+") as locks:
        fcntl.fcntl(locks, fcntl.F_OFD_SETLKW, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 1, 1, 0))
        yield


def stepped(model, optimizer):
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_an_unfinished_save_is_never_resumed_and_total_damage_is_never_a_fresh_start(folder):
    def die_in_step_20():
        run = Run(folder)
        run.track(array=np.full(9, 10))
        run.save(10).wait()
        run.save(20, state={"large": np.ones(30_000_000, np.uint8)})
        while not leftovers(folder):
            pass
        with held_writer(folder):
            os.kill(os.getpid(), signal.SIGKILL)

    while not (folder.exists() and leftovers(folder)):
        shutil.rmtree(folder, ignore_errors=True)
        with child(die_in_step_20) as process:
            process.join(60)
        assert process.exitcode == -signal.SIGKILL
    array = np.zeros(9, np.int64)
    with Run(folder) as run:
        run.track(array=array)
        with pytest.warns(UserWarning, match="ended before it had saved 'step-00000020.pt'"):
            checkpoint = run.resume(skip=["rng"])
    assert checkpoint.step == 10 and (array == 10).all() and not leftovers(folder)
    os.truncate(checkpoint.path, 700)
    with Run(folder) as run, pytest.raises(DamagedError, match="step-00000010"):
        run.resume()


def test_no_zeroed_or_swapped_block_reaches_the_live_model(run):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    run.track(model=model)
    path = run.save(1).wait().path
    sound = path.read_bytes()
    nn.init.ones_(model[0].weight)
    live = copy.deepcopy(model.state_dict())
    for at in range(0, len(sound) - 1024, 512):
        first, second, rest = sound[at : at + 512], sound[at + 512 : at + 1024], sound[at + 1024 :]
        for changed in {bytes(512) + second, second + first} - {first + second}:
            path.write_bytes(sound[:at] + changed + rest)
            with pytest.raises(DamagedError):
                run.resume(path)
            assert_same(model.state_dict(), live)


def test_checkpoints_that_have_swapped_names_are_not_taken_for_each_other(folder):
    with Run(folder) as run:
        one, two, three = (run.save(step).wait().path for step in (1, 2, 3))
    two.rename(folder / "aside")
    three.rename(two)
    (folder / "aside").rename(three)
    with Run(folder) as run, pytest.warns(UserWarning, match="newer, but was saved as") as seen:
        assert run.resume().path == one
    assert len(seen) == 2
    assert two.exists() and three.exists()


@pytest.mark.parametrize("filename", ["{step}.pt", "{loss}.pt"])
def test_the_newest_is_not_told_by_the_order_of_names(folder, filename):
    with Run(folder, keep=[Last(1)], filename=filename) as run:
        run.save(9000, {"loss": 0.9})
        run.save(10000, {"loss": 0.1})
    assert steps(waypost.open(folder)) == [10000]
    assert torch.load(folder / "latest.pt")["step"] == 10000


def test_no_checkpoint_takes_a_links_name(folder):
    with Run(folder, keep=[Best(1, "loss", "min")], filename="bes{step:c}.pt") as run:
        run.save(ord("a"), {"loss": 1}).wait()
        with pytest.raises(ValueError, match="link's name"):
            run.save(ord("t"), {"loss": 0}).wait()
    assert torch.load(folder / "best.pt")["step"] == ord("a")


def test_what_changes_behind_a_held_writer_is_not_in_the_file(folder):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    stepped(model, optimizer)
    notes, metrics = {"seen": [1]}, {"loss": torch.tensor(1.0)}
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "notes": notes}
    expected = copy.deepcopy({**state, "metrics": {"loss": 1.0}})
    with Run(folder, max_staging_bytes=1 << 28) as run:
        run.track(model=model, optimizer=optimizer)
        with held_writer(folder):
            run.save(1)
            pending = run.save(2, metrics, {"notes": notes})
            stepped(model, optimizer)
            notes["seen"].append(2)
            metrics["loss"] += 1
            assert not pending.done()
    loaded = torch.load(pending.wait().path)
    assert_same({name: loaded[name] for name in expected}, expected)


def test_a_held_writer_stops_the_caller_at_the_bound(folder):
    returned = []

    def save_all():
        for step in range(1, 9):
            returned.append(run.save(step))

    with Run(folder, keep=[Last(1)], max_staging_bytes=40 << 20) as run:
        run.track(tensor=torch.ones(4 << 20))
        saver = threading.Thread(target=save_all)
        with held_writer(folder):
            saver.start()
            saver.join(1)
            # Two fit, and the one that waits to commit has given its memory back.
            count = len(returned)
        saver.join()
    assert count <= 3 and steps(waypost.open(folder)) == [8]


def test_generators_and_numpy_scalars_pass_the_restricted_loader(run):
    run.track(own=np.random.default_rng(0), legacy=np.random.RandomState(0))
    path = run.save(1, {"loss": np.float32(0.5)}, {"best": np.float64(2)}).wait().path
    loaded = torch.load(path, weights_only=True)
    assert {"python", "numpy", "torch"} <= set(loaded["rng"])
    assert (loaded["metrics"], loaded["best"]) == ({"loss": 0.5}, 2)
    with pytest.raises(TypeError, match="'config.hook'"):
        run.save(2, state={"config": {"hook": lambda: 0}})
    assert steps(run) == [1]


def test_keys_that_collide_without_their_wrappers_are_refused(run):
    model = nn.Sequential(nn.DataParallel(nn.Linear(2, 2)))
    model[0].weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match="'0.weight' and '0.module.weight'.*same name"):
        run.track(model=model)
        run.save(1)


def test_tied_weights_are_stored_once_and_train_as_one_after_a_resume(folder):
    def train(until):
        model = nn.Sequential(nn.Embedding(1000, 50), nn.Linear(50, 1000, bias=False))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Run(folder) as run:
            run.track(model=model, optimizer=optimizer)
            run.resume()
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
            return model, run.save(until).wait()

    first, _ = train(1)
    second, checkpoint = train(2)
    first.zero_grad()
    first(torch.tensor([1])).sum().backward()
    torch.optim.SGD(first.parameters(), 0.1).step()
    assert_same(torch.load(checkpoint.path)["model"], first.state_dict())
    assert second[0].weight is second[1].weight
    assert checkpoint.size < 1.2 * second[0].weight.nbytes


def test_a_file_from_a_missing_gpu_can_be_shown_verified_and_resumed(run, path, tmp_path):
    def retag(name, data):
        return data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3")

    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({"model": source.state_dict()}, tmp_path / "plain.pt")
    rezip(tmp_path / "plain.pt", path, retag)
    assert b"cuda:3" in path.read_bytes()
    assert "weight" in cli("show", path).stdout and waypost.verify(path).ok
    run.track(model=model)
    run.resume(init=path)
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("name", ["雪", "😀 {x}", os.fsdecode(b"\xff\xfe")])
def test_any_name_works_for_a_run_and_its_files(tmp_path, name):
    folder, escaped = tmp_path / name, name.replace("{", "{{").replace("}", "}}")
    for step in (1, 2, 3):
        with Run(folder, keep=[Last(1)], filename=escaped + "{step}.pt") as run:
            run.resume()
            assert run.step == step - 1
            run.save(step, {"損失": 1}, pin=step == 1)
    assert names(folder) == ["latest.pt", f"{name}1.pt", f"{name}3.pt"]
    assert [each.metrics for each in waypost.open(folder).history] == [{"損失": 1}] * 3
    assert waypost.load(folder / "latest.pt")["step"] == 3
    for command in ("ls", "verify", "prune"):
        assert cli_json(command, folder)


def test_a_run_that_went_through_a_bucket_and_back_loses_nothing(folder, tmp_path):
    """A bucket keeps no links, times, modes or empty folders."""
    with Run(folder, keep=[Last(1), Best(1, "loss", "min")]) as run:
        run.save(1, {"loss": 9}, pin=True)
        save_losses(run, [0.1, 0.5], first=2)
    strangers = ["notes.txt", ".hidden", "step-00000004.pt.part", "step-00000005.pt"]
    for name in strangers:
        (folder / name).write_text("mine")
    for place in (tmp_path / "bucket", tmp_path / "back"):
        for file in filter(os.path.isfile, list(folder.rglob("*"))):
            (place / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, place / file.relative_to(folder))
        folder = place
        Run(folder, keep=[Last(1), Best(1, "loss", "min")]).close()
        assert "step-00000005.pt" in cli("prune", folder, status=1).stdout  # As if damaged.
        view = waypost.open(folder)
        assert steps(view) == [1, 2, 3] and all(waypost.verify(x).ok for x in view.checkpoints)
        assert all((folder / name).read_text() == "mine" for name in strangers)


def test_a_signal_in_the_middle_of_a_save_gives_one_more_at_the_next_step(folder):
    with Run(folder, every=5, stop_on=[signal.SIGUSR1]) as run:
        for step in range(1, 20):
            if run.due(step):
                with held_writer(folder) if step == 5 else contextlib.nullcontext():
                    pending = run.save(step)
                    if step == 5:
                        os.kill(os.getpid(), signal.SIGUSR1)
                        assert not pending.done() and not run.stopping
            if run.stopping:
                break
    assert steps(waypost.open(folder)) == [5, 6]

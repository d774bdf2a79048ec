"""Keep rules with `only`, which rewrite old checkpoints without the entries that nobody needs."""

import collections
import os
import shutil
import stat

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from support import assert_same, cli, cli_json, damage, names, run_python, steps
from support.advice import arguments_in, error_of, paste, warning_of
from support.operations import RUNS, Job, steps_where
from support.ranks import on_ranks
from waypost import Best, Every, Last

each_shape = pytest.mark.parametrize("kind", RUNS.values(), ids=RUNS)
KEEP = [Last(1), Best(2, "loss", "min", only=["model"])]


def train(folder, kind=waypost.Run, keep=KEEP, losses=(1, 2, 3, 4), width=4, **options):
    job = Job(width)
    with job.running(folder, kind, keep=keep, **options) as run:
        run.resume()
        return job.save_losses(run, losses)


@each_shape
def test_an_old_checkpoint_keeps_its_place_in_a_third_of_the_size(folder, kind):
    states = train(folder, kind, width=1024, config={"lr": 1})
    run = waypost.open(folder)
    best, _, latest = run.checkpoints
    assert steps_where(folder, "slim") == [1, 2] and run.best == best
    assert best.size <= 0.34 * latest.size and best.metrics == {"loss": 1}
    assert best.info["config"] == {"lr": 1} and waypost.verify(best).ok
    assert_same(dict(best.load()["model"]), states[1])
    assert best.load().keys() - {"ranks"} == {"model", "step", "metrics"}
    stock = {"model": {key: torch.zeros_like(each) for key, each in states[1].items()}}
    if kind is waypost.Run:
        stock = torch.load(best.path)
    else:
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(stock, checkpoint_id=best.path)
        assert len(list(best.path.iterdir())) == 3
    assert_same(dict(stock["model"]), states[1])
    assert [each["slim"] for each in cli_json("ls", folder)["checkpoints"]] == [True, True, False]
    assert "slim" in cli("ls", folder).stdout
    cli("verify", folder)


def test_odd_values_views_and_permissions_survive_the_rewrite(folder):
    base = torch.arange(12.0).reshape(3, 4)
    odd = {
        "column": base[:, 1],
        "tied": [twice := torch.ones(2, dtype=torch.bfloat16), twice],
        "array": np.arange(3, dtype=np.int16),
        "empty": torch.zeros(0, 3),
        "queue": collections.deque([np.float32(2), b"\xff"], maxlen=5),
    }
    with waypost.Run(folder, keep=[Last(2, only="odd")]) as run:
        first = run.save(1, state={"odd": odd, "base": base}).wait()
        before = first.load()["odd"]
        first.path.chmod(0o640)
        run.save(2, state={"odd": odd, "base": base})
    after = first.load()
    assert list(after) == ["odd", "step", "metrics"]
    assert_same(after["odd"], before)
    assert after["odd"]["tied"][0] is after["odd"]["tied"][1]
    assert stat.S_IMODE(first.path.stat().st_mode) == 0o640


@each_shape
def test_the_pinned_and_the_held_stay_whole_and_prune_takes_them_up_later(folder, kind):
    job = Job()
    with job.running(folder, kind, keep=[Every(1, only=["model"])]) as run:
        run.save(1, pin=True)
        run.save(2).wait()
        with waypost.open(folder).hold(2):
            run.save(3)
            run.save(4)
            run.close()
    assert steps_where(folder, "slim") == [3]
    planned = cli_json("prune", folder, "--dry-run")
    assert steps_where(folder, "slim") == [3]
    assert cli_json("prune", folder)["slimmed"] == planned["slimmed"]
    assert steps_where(folder, "slim") == [2, 3] and len(planned["slimmed"]) == 1


def test_a_checkpoint_stays_whole_until_a_rule_that_needs_all_has_its_metric(folder):
    train(
        folder, keep=[Best(1, "loss", "min"), Last(9, only=["model"])], losses=[5, None, None, 6, 7]
    )
    run = waypost.open(folder)
    assert steps_where(folder, "slim") == [4]
    run.report(2, {"loss": 1})
    run.report(3, {"loss": 9})
    assert [each.step for each in run.prune()] == [1, 3]
    assert steps_where(folder, "slim") == [1, 3, 4] and not run.best.slim


@each_shape
def test_several_rules_keep_the_union_and_then_less(folder, kind):
    with kind(folder, keep=[Last(2, only=["a", "b"]), Every(9, only=["a"])]) as run:
        for step in (1, 2):
            run.save(step, state=dict.fromkeys("abc", torch.ones(3)))
    first = waypost.open(folder).checkpoints[0]
    assert first.load().keys() & {*"abc"} == {*"ab"}
    with kind(folder, keep=[Last(2, only=["b", "a"]), Every(9, only=["a"])]) as run:
        run.save(3, state=dict.fromkeys("abc", torch.ones(3)))
    assert first.load().keys() & {*"abc"} == {"a"} and waypost.verify(first).ok


@each_shape
def test_a_name_that_no_checkpoint_has_loses_nothing(folder, kind):
    with pytest.warns(UserWarning, match="`only` names 'modle'.* choose from .*'model'"):
        train(folder, kind, [Last(3, only=["modle"])])
    assert not steps_where(folder, "slim")
    waypost.open(folder).prune([Last(3, only=["model"])])
    assert steps_where(folder, "slim") == [2, 3]


def test_rules_are_values_and_refuse_an_empty_list():
    assert Last(1, only="model") == Last(1, only=["model"]) != Last(1)
    assert repr(Best(1, "a", "min", only=["m"])) == "Best(n=1, metric='a', mode='min', only=['m'])"
    assert repr(Last(1)) == "Last(n=1)" and len({Every(1, only=["m"]), Every(1)}) == 2
    advice = arguments_in(error_of(waypost.UsageError, "only is empty", Last, 1, only=[]))
    assert Last(1, **advice).only == ("model",)


@pytest.mark.parametrize("harm", [damage, os.unlink])
def test_a_resume_takes_no_slim_checkpoint_unasked(folder, harm):
    train(folder)
    harm(waypost.open(folder).latest.path)
    with Job().running(folder, keep=KEEP) as run:
        advice = error_of(waypost.DamagedError, "what is left of step 2", run.resume)
        assert run.resume(2, **arguments_in(advice)).slim


def test_resuming_a_slim_checkpoint_names_the_way_to_take_what_is_left(folder):
    train(folder)
    with Job().running(folder, keep=KEEP) as run:
        advice = error_of(waypost.MismatchError, "is slim", run.resume, "best")
        assert run.resume("best", **arguments_in(advice)).slim


def test_nothing_is_made_slim_in_favour_of_a_damaged_checkpoint(folder):
    train(folder, keep=None, losses=[1, 2])
    damage(folder / "latest.pt")
    warning_of("is damaged", waypost.open(folder).prune, [Last(2, only=["model"])])
    assert not steps_where(folder, "slim")


def test_damage_in_what_would_be_kept_gets_no_new_checksum(folder):
    train(folder, keep=None, losses=[1, 2])
    damage(first := folder / "step-00000001.pt")
    assert cli_json("prune", folder, "--keep", "every:1:only=model", status=2)["failed"]
    assert not waypost.verify(first).ok and not list(folder.glob(".slim*"))


def test_the_last_good_checkpoint_stays_whole_after_a_divergence(folder):
    job = Job()
    with job.running(folder, keep=[Last(3, only=["model"])]) as run:
        warning_of("diverged", job.save_losses, run, [1] * 5, diverges_at=3)
    assert steps_where(folder, "slim") == [1, 3, 4]


@each_shape
def test_the_mirror_follows(folder, tmp_path, kind):
    mirror = tmp_path / "mirror"
    train(folder, kind, losses=[1], mirror=mirror)
    train(folder, kind, losses=[2, 3], mirror=mirror)
    assert steps_where(mirror, "slim") == steps_where(folder, "slim") == [1, 2]
    for each in waypost.open(folder).checkpoints:
        assert each.path.is_file() or names(mirror / each.path.name) == names(each.path)
    cli("verify", mirror)
    shutil.rmtree(folder)
    with Job().running(folder, kind, keep=KEEP, mirror=mirror) as run:
        assert run.resume().step == 3 and run.best.slim and "model" in run.best.load()


def test_each_ranks_shards_and_own_values_stay(folder):
    def job(rank):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer, own = torch.optim.Adam(model.parameters()), {"n": rank}
        with waypost.distributed.Run(folder, keep=[Last(2, only=["model", "own"])]) as run:
            run.track(model=model, optimizer=optimizer)
            run.track_local(own=own, other={"big": torch.zeros(100_000)})
            states = []
            for step in (1, 2):
                model(torch.randn(3, 4)).square().sum().backward()
                optimizer.step()
                states.append([model[0].weight.to_local().clone(), model[1].running_mean.clone()])
                run.save(step)
        with waypost.distributed.Run(folder) as run:
            run.track(model=model)
            run.track_local(own=own)
            own["n"] = None
            resumed = run.resume(1, only=["model", "own"])
        assert_same(
            [model[0].weight.to_local().detach(), model[1].running_mean],
            [each.detach() for each in states[0]],
        )
        return own["n"], resumed.slim, resumed.size < 100_000

    assert on_ranks(2, job) == [(0, True, True), (1, True, True)]


def test_the_rewrite_streams(folder):
    with waypost.Run(folder) as run:
        run.save(1, state={"model": np.ones(300_000_000, np.uint8), "rest": 1}, wait=True)
        run.save(2, state={"model": 1}, wait=True)
    code = """
        import sys, waypost
        assert len(waypost.open(sys.argv[1]).prune([waypost.Last(2, only=["model"])])) == 1
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(run_python(code, folder).stdout) < 200_000


def test_a_job_that_just_ends_finishes_its_rewrites(folder):
    code = """
        import sys, waypost
        run = waypost.Run(sys.argv[1], keep=[waypost.Last(2, only=["a"])])
        for step in (1, 2):
            run.save(step, state={"a": bytes(9_000_000), "b": 1})
    """
    run_python(code, folder)
    assert steps_where(folder, "slim") == [1] and not list(folder.glob(".slim*"))


@each_shape
def test_convert_does_not_write_over_a_runs_own_files(folder, kind):
    train(folder, kind, [Last(1), Best(1, "loss", "min")])
    best = waypost.open(folder).best
    for target in (best.path, next(folder.glob("best*")), *best.path.glob("*.distcp")):
        refusal = cli("convert", best.path, target, "--key", "model", "--force", status=2).stderr
    rule = refusal.partition("such as ")[2].replace("val_loss", "loss")
    paste(f"waypost prune {folder} {rule}")
    assert steps_where(folder, "slim") == [1] and steps(waypost.open(folder)) == [1, 4]
    for _ in range(2):
        cli("convert", best.path, folder / "weights.pt", "--key", "model", "--force")


def test_a_save_that_is_mostly_frozen_names_trainable_once(folder):
    model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 2))
    with waypost.Run(folder) as run:
        run.track(model=model)
        warning_of("frozen weights.* waypost.Trainable", run.save, 1)
        whole = run.save(2).wait()
    with waypost.Run(folder) as run:
        run.track(model=waypost.Trainable(model))
        assert run.save(3).wait().size < whole.size / 10

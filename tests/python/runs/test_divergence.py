"""A NaN is found in the save that first holds it, and costs no good checkpoint."""

import math
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from support import ROOT, cli, cli_json, start_python, steps
from support.advice import arguments_in, choices_in, error_of, warning_of
from support.operations import RUNS, Job, steps_where
from support.ranks import on_ranks
from waypost import Best, Last

each_shape = pytest.mark.parametrize("kind", RUNS.values(), ids=RUNS)
DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2"]
LAST_TWO = [Last(2)]


def diverge(folder, kind=waypost.Run, keep=LAST_TWO, losses=(5, 4, 3, 2, 1, 0), **options):
    job = Job()
    with job.running(folder, kind, keep=keep, **options) as run:
        return warning_of("has diverged", job.save_losses, run, losses, diverges_at=4)


@each_shape
def test_good_checkpoints_stay_and_a_resume_takes_the_last(folder, kind):
    warning = diverge(folder, kind)
    assert "'model.0.weight' holds NaN at step 4" in warning and "good step is 3" in warning
    assert steps(waypost.open(folder)) == [2, 3, 5, 6]
    assert steps_where(folder, "diverged") == [5, 6]
    assert [each.step for each in waypost.open(folder).history if each.diverged] == [4, 5, 6]
    assert not any(waypost.verify(each).problems for each in waypost.open(folder).checkpoints)

    job = Job()
    with job.running(folder, kind, keep=[Last(2)]) as run:
        assert "Lower the rate" in warning_of("resumed from step 3", run.resume)
        job.save_losses(run, [1, 1])
        assert run.resume().step == 5 and not run.latest.diverged
        assert run.resume(6).diverged and job.model[0].weight.isnan().all()


def test_the_verdict_lies_in_the_file_itself(folder):
    diverge(folder)
    shutil.rmtree(folder / ".waypost")
    assert steps_where(folder, "diverged") == [5, 6]
    assert torch.load(folder / "latest.pt")["step"] == 6


@each_shape
def test_a_diverged_checkpoint_is_not_the_best_while_another_has_a_score(folder, kind):
    diverge(folder, kind, [Best(1, "loss", "min")])
    with Job().running(folder, kind, keep=[Best(1, "loss", "min")]) as run:
        warning_of("the best in .* is step 3", lambda: run.best)
        assert run.best.step == 3 and next(folder.glob("best*")).resolve() == run.best.path
        assert run.is_best({"loss": 2.5})
        warning_of("resumed from step 3", run.resume, "best")


def test_the_last_good_checkpoint_stays_although_no_rule_keeps_it(folder):
    diverge(folder, keep=[Best(1, "loss", "max")])
    assert steps(waypost.open(folder)) == [1, 3, 6]


def test_with_no_good_checkpoint_left_a_resume_says_so(folder):
    diverge(folder)
    for each in waypost.open(folder).checkpoints[:2]:
        each.path.unlink()
    with Job().running(folder) as run:
        warning_of("no good checkpoint can take its place", run.resume)
        assert run.step == 6


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_nan_is_found_in_any_dtype_and_any_chunk(run, dtype, wait):
    model = nn.Module()
    model.weight = nn.Parameter(torch.zeros(3, 1_000_001).to(getattr(torch, dtype)).t())
    run.track(model=model)
    assert not run.save(1, wait=wait).wait().diverged
    model.weight.data[-1, -1] = torch.tensor(math.nan).to(model.weight.dtype)
    with pytest.warns(UserWarning, match="'model.weight' holds NaN"):
        assert run.save(2, wait=wait).wait().diverged


def test_a_moment_counts_and_what_is_not_trained_does_not(folder):
    job, best = Job(), {"so_far": torch.zeros(3)}
    job.model[0].bias.requires_grad_(False)
    with job.running(folder) as run:
        run.track(best=best)
        job.save_losses(run, [1])
        for each in (job.model[1].running_mean, job.model[0].bias, best["so_far"]):
            each.data[0] = math.nan
        job.model[0].weight.data[0] = math.inf
        loss = torch.tensor(math.nan, requires_grad=True)
        assert not run.save(2, {"loss": math.nan}, {"last": loss}).wait().diverged
        job.optimizer.state[job.model[1].bias]["exp_avg_sq"][1] = math.nan
        warning_of("'optimizer.state.3.exp_avg_sq'", lambda: run.save(3).wait())


@each_shape
def test_a_nan_from_the_first_save_is_excused_in_that_tensor_for_good(folder, kind):
    model = nn.ParameterDict({"mask": torch.full((3,), math.nan), "weight": torch.ones(3)})
    for step in (1, 2, 3):
        with kind(folder, keep=[Last(1)]) as run:
            run.track(model=model)
            run.resume()
            assert not run.save(step).wait().diverged
            if step == 3:
                model["weight"].data[1] = math.nan
                warning_of("'model.weight' holds NaN", lambda run=run: run.save(4).wait())


@each_shape
def test_a_divergence_before_the_first_save_is_warned_of_once(folder, kind):
    model = nn.Linear(2, 2)
    for parameter in model.parameters():
        parameter.data.fill_(math.nan)
    with kind(folder) as run:
        run.track(model=model)
        warning_of("NaN since the first save", lambda: run.save(1).wait())
        assert not run.save(2).wait().diverged


def test_a_run_that_was_never_searched_can_diverge_at_its_next_save(folder):
    shutil.copytree(ROOT / "tests/released/0.1/files/run", folder)
    oldest = waypost.open(folder).checkpoints[0]
    key, weight = next(iter(oldest.load()["model"].items()))
    with waypost.Run(folder) as run:
        run.track(model={key: torch.full_like(weight, math.nan)})
        warning_of(f"'model.{key}' holds NaN", lambda: run.save(10**6).wait())


def test_a_tree_counts_under_the_usual_names(run):
    state = waypost.Ref({"params": {"w": np.ones(3)}, "best": np.ones(3)})
    run.track(state=state)
    run.save(1)
    state.value["best"] *= math.nan
    assert not run.save(2).wait().diverged
    state.value["params"]["w"][0] = math.nan
    warning_of("'state.params.w' holds NaN", lambda: run.save(3).wait())


@pytest.mark.parametrize("place", ["shard", "local"])
def test_a_nan_on_one_rank_alone_is_known_to_all(folder, place):
    def job(rank):
        models = {"shard": fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))}
        models["local"] = nn.Linear(2, 2)
        with waypost.distributed.Run(folder) as run:
            run.track(shard=models["shard"])
            run.track_local(local=models["local"])
            run.save(1)
            run.wait()
            if rank == 1:
                weight = models[place].weight.data
                (weight.to_local() if place == "shard" else weight)[0, 0] = math.nan
            with pytest.warns(UserWarning) as seen:
                return run.save(2).wait().diverged, run.resume().step, str(seen[0].message)

    for diverged, step, warning in on_ranks(2, job):
        assert (diverged, step) == (True, 1) and f"'{place}.weight' holds NaN" in warning


def test_ls_and_the_plot_mark_the_divergence(folder):
    diverge(folder)
    listing = cli_json("ls", folder)
    assert [each["step"] for each in listing["checkpoints"] if each["diverged"]] == [5, 6]
    assert "diverged at step 4" in cli("ls", folder).stdout
    assert cli_json("ls", folder.parent)["runs"][0]["diverged"]
    assert "diverged" in cli("ls", folder.parent).stdout
    assert "diverged: step 4" in waypost.open(folder).plot().axes[0].get_legend_handles_labels()[1]


@each_shape
def test_a_rewind_lasts_deletes_nothing_and_can_be_undone(folder, kind):
    job = Job()
    with job.running(folder, kind, keep=[Last(3)]) as run:
        job.save_losses(run, [3, 2, 1])
    assert cli_json("rewind", folder, 1)["step"] == 1
    assert next(folder.glob("latest*")).resolve() == waypost.open(folder).checkpoints[0].path
    for _ in range(2):
        with job.running(folder, kind, keep=[Last(3)]) as run:
            assert run.resume().step == 1 and steps(run) == [1, 2, 3]
    with job.running(folder, kind, keep=[Last(3)]) as run:
        assert run.rewind(3).step == run.resume().step == 3
        run.rewind(2)
        run.resume()
        job.save_losses(run, [0, 0])
        assert run.resume().step == 4 and steps(run) == [2, 3, 3, 4]
        assert [each.commit for each in run.prune()] == [3]


def test_a_rewind_says_when_it_leaves_the_best_behind(folder):
    job = Job()
    with job.running(folder, keep=[Last(3), Best(1, "loss", "min")]) as run:
        job.save_losses(run, [3, 1, 2])
    assert "no longer the best" not in cli("rewind", folder, 2).stdout
    assert "Step 2 is among those, and so is no longer the best" in cli("rewind", folder, 1).stdout


def test_a_rewind_takes_a_diverged_checkpoint_without_a_word(folder):
    diverge(folder)
    with Job().running(folder) as run:
        run.rewind(5)
        assert run.resume().step == 5


def test_a_rewind_is_refused_beside_a_writer_whose_next_save_would_undo_it(folder):
    diverge(folder)
    code = "import sys, waypost; run = waypost.Run(sys.argv[1]); print(flush=True); input()"
    with start_python(code, folder, stdin=-1) as writer:
        writer.stdout.readline()
        assert "Stop that job first" in cli("rewind", folder, 2, status=2).stderr
        writer.kill()
    assert waypost.open(folder).rewind(2).step == 2


def test_a_rewind_to_a_slim_checkpoint_names_the_way_to_resume_it(folder):
    job = Job()
    with job.running(folder, keep=[Last(2, only=["model"])]) as run:
        job.save_losses(run, [1, 2])
    with job.running(folder) as run:
        advice = arguments_in(error_of(waypost.UsageError, "slim", run.rewind, 1))
        assert run.resume(1, **advice).step == 1


def test_a_rewind_and_a_divergence_come_back_from_the_mirror(folder, tmp_path):
    diverge(folder, mirror=tmp_path / "mirror")
    with Job().running(tmp_path / "second", keep=[Last(2)], mirror=tmp_path / "mirror") as run:
        warning_of("passing over checkpoints.* diverged", run.resume)
        assert run.step == 3
    with Job().running(folder, keep=[Last(2)], mirror=tmp_path / "mirror") as run:
        run.rewind(2)
    for _ in range(2):
        with Job().running(tmp_path / "third", keep=[Last(2)], mirror=tmp_path / "mirror") as run:
            assert run.resume().step == 2


def test_a_mirrored_run_is_rewound_on_a_machine_that_has_nothing_yet(folder, tmp_path):
    diverge(folder, mirror=tmp_path / "mirror")
    with Job().running(tmp_path / "second", keep=[Last(2)], mirror=tmp_path / "mirror") as run:
        run.rewind(2)
        error_of(waypost.UsageError, r"rewound.* call resume\(\)", run.save, 7)
        assert run.resume().step == 2 and run.save(3).wait().commit == 7


def test_every_rank_may_rewind(folder):
    def job(rank):
        with waypost.distributed.Run(folder) as run:
            for step in (1, 2):
                run.save(step)
            return run.rewind(1).step, run.resume().step, run.save(2).wait().commit

    assert on_ranks(2, job) == [(1, 1, 3)] * 2


def test_a_false_start_excuses_no_later_divergence(folder):
    job = Job()
    with job.running(folder) as run:
        job.save_losses(run, [1], diverges_at=1)
    job = Job()
    with job.running(folder) as run:
        warning_of("NaN at step 2", job.save_losses, run, [1, 1], diverges_at=2)


def test_a_job_that_diverges_at_each_restart_does_not_fill_the_disk(folder):
    diverge(folder)
    for _ in range(3):
        job = Job()
        with job.running(folder, keep=[Last(2)]) as run:
            warning_of("resumed from step 3", run.resume)
            warning_of("has diverged", job.save_losses, run, [1, 1, 1], diverges_at=4)
    assert steps(waypost.open(folder)) == [2, 3, 5, 6]


def test_the_rate_is_lowered_as_the_warnings_advise(folder):
    def start(rate, run):
        job = Job()
        schedule = torch.optim.lr_scheduler.OneCycleLR(job.optimizer, rate, total_steps=9)
        run.track(model=job.model, optimizer=job.optimizer, schedule=schedule)
        return job

    with waypost.Run(folder) as run:
        warning_of("has diverged", start(1, run).save_losses, run, [1, 1], diverges_at=2)
    with waypost.Run(folder) as run:
        start(0.01, run)
        advice = choices_in(warning_of("built differently", run.resume))[-1]
    with waypost.Run(folder) as run:
        job = start(0.01, run)
        warning_of("resumed from step 1", run.resume, **advice)
        assert job.optimizer.param_groups[0]["max_lr"] == 0.01


def test_a_jax_tree_under_any_name_counts_by_its_matrices(run):
    jnp = pytest.importorskip("jax.numpy")
    state = waypost.Ref((jnp.ones((2, 2)), jnp.ones(())))
    run.track(network=state)
    run.save(1)
    state.value = (state.value[0], jnp.array(math.nan))
    assert not run.save(2).wait().diverged
    state.value = (state.value[0] * math.nan, state.value[1])
    warning_of("'network.0' holds NaN", lambda: run.save(3).wait())

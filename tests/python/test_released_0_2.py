"""What release 0.2 stored, and 0.1 could not, must open for ever."""

import runpy
import shutil
from types import SimpleNamespace

import pytest

import waypost
import waypost.distributed
from support import ROOT, assert_same, cli_json, names
from support.ranks import on_ranks

RELEASE = ROOT / "tests" / "released" / "0.2"
made = SimpleNamespace(**runpy.run_path(str(RELEASE / "make.py")))


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(RELEASE / "files", tmp_path / "files", copy_function=shutil.copyfile)


def weights(step):
    return made.first.trained(step)["model"].state_dict()


def test_every_checkpoint_verifies(files):
    found = cli_json("verify", *files.iterdir())["files"]
    assert len(found) == 13 and all(each["ok"] and each["checksummed"] for each in found)


def resume_and_save(run, step):
    objects, more = made.first.trained(0), made.extras()
    with run:
        run.track(objects, **more)
        assert run.resume().info["config"] == made.CONFIG and run.step == step
        assert_same(objects["model"].state_dict(), weights(step))
        assert more["counter"].value == {"seen": sum(range(2 * step))}
        assert next(iter(more["batches"])).tolist() == [2 * step % 8, 2 * step % 8 + 1]
        assert not run.save(9, {"loss": 9.0}).wait().diverged


def test_a_run_keeps_what_is_slim_diverged_and_rewound(files):
    view = waypost.open(files / "run")
    assert [(each.step, each.slim, each.diverged) for each in view.checkpoints] == [
        (1, True, False), (3, False, False), (4, False, False), (5, False, True),
    ]  # fmt: skip
    assert_same(view.best.load()["model"], weights(1))
    listing = cli_json("ls", view.path)
    assert listing["rules"] == ["Last(2)", "Best(1, loss, min, only=[model])"]
    assert all(each["duration"] > 0 for each in listing["history"])
    resume_and_save(waypost.Run(view.path, keep=made.rules(), config=made.CONFIG), made.REWOUND_TO)
    assert [each.step for each in view.prune()] == [4, 5]


def test_a_mirror_resumes_past_its_divergence(files, folder):
    url = (files / "mirror").as_uri()
    run = waypost.Run(folder, keep=made.rules(), config=made.CONFIG, mirror=url)
    with pytest.warns(UserWarning, match="diverged"):
        resume_and_save(run, made.DIVERGED_AT - 1)
    assert waypost.open(folder).best.slim


def test_a_mirrors_journal_is_read_with_its_additions(files):
    assert list((files / "long/.waypost/additions").iterdir())
    history = waypost.open((files / "long").as_uri()).history
    assert [len(each.metrics) for each in history] == [34, 34, 1]


def test_ranks_that_differ_get_their_own_values_from_whole_and_slim_checkpoints(files):
    def job(rank):
        model, own, found = made.first.trained(0)["model"], {"rank": None}, []
        with waypost.distributed.Run(files / "ranks") as run:
            run.track(model=model)
            run.track_local(own=own)
            for source, only in (("latest", None), ("best", ["model"])):
                found.append((run.resume(source, only=only).slim, model.bias[0].item()))
        return own["rank"], found

    assert on_ranks(2, job) == [(x, [(False, 30 + x), (True, 10 + x)]) for x in (0, 1)]


def test_an_attached_trainers_folder_resumes_and_rotates(files, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers = pytest.importorskip("transformers", "5", "it cannot read what version 5 wrote")
    from waypost.transformers import attach

    trainer = made.first.trainer(files / "trainer", 4, transformers.TrainerCallback())
    attach(trainer)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.model.weight.tolist() == [-2.0] * 2
    assert names(files / "trainer") == ["checkpoint-4"]
    assert [each.step for each in waypost.open(files / "trainer").history] == [1, 2, 3, 4]

"""The examples of release 0.1 run as they were written."""

import filecmp
import runpy
import signal
import sys

import pytest
import yaml

import waypost
from support import ROOT
from waypost.transformers._internals import loadable_rng_state

RELEASED = ROOT / "tests" / "released" / "examples_0_1"
# Each with the option that sets its length, and two lengths: the second run resumes the first.
SCRIPTS = {
    "train_digits.py": ("--steps", 5, 10),
    "slurm/train.py": ("--steps", 5, 10),
    "train_with_lightning.py": ("--epochs", 1, 2),
    "train_with_transformers.py": ("--steps", 10, 20),
}


def test_those_that_are_not_run_here_are_still_todays():
    """The tests of today's examples run those. Add one to this file when you change it."""
    sources = [each for each in RELEASED.rglob("*.*") if each.suffix not in (".pyc", ".md")]
    names = {str(each.relative_to(RELEASED)) for each in sources if each.is_file()}
    others = {name for name in names - SCRIPTS.keys() if not name.startswith("translation/")}
    others.remove("slurm/job.sbatch")  # test_slurm_example.py runs both versions.
    assert others == set(filecmp.cmpfiles(RELEASED, ROOT / "examples", others, shallow=False)[0])


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_trains_and_resumes(script, folder, monkeypatch):
    option, *lengths = SCRIPTS[script]
    handler, reached = signal.getsignal(signal.SIGTERM), []
    for length in lengths:
        monkeypatch.setattr(sys, "argv", [script, str(folder), f"{option}={length}"])
        try:
            with loadable_rng_state():  # Only Transformers 4.46 needs it, to read its own file.
                runpy.run_path(str(RELEASED / script), run_name="__main__")
        except SystemExit as ending:
            assert ending.code == 0
        reached.append(waypost.open(folder).latest.step)
    signal.signal(signal.SIGTERM, handler)
    assert reached[1] == 2 * reached[0] > 0


def test_the_translation_job_trains_and_resumes(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED.parent)  # As a package of its own, beside today's.
    config = yaml.safe_load((RELEASED / "translation/config.yaml").read_text())
    for steps in (2, 4):
        small = {"steps": steps, "width": 8, "training_sentences": 40, "validation_sentences": 20}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | small))
        monkeypatch.setattr(sys, "argv", ["", str(folder), f"--config={tmp_path}/config.yaml"])
        runpy.run_module(f"{RELEASED.name}.translation", run_name="__main__")
    assert [each.step for each in waypost.open(folder).history] == [2, 4]

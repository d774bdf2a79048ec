import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace

import pytest
import sacrebleu
import torch
import yaml

import waypost
from support import ROOT, assert_same, steps
from support.manual import blocks, shell

sys.path.append(str(ROOT / "examples"))

from translation.__main__ import main
from translation.agent import decode, td_targets, to_transitions
from translation.config import read_config
from translation.task import END, make_pairs, text
from translation.train import Trainer, train

pytestmark = pytest.mark.filterwarnings("ignore:.* starts afresh, but")

SHIPPED = read_config(ROOT / "examples" / "translation" / "config.yaml")
# Epochs, syncs and saves fall out of step with each other, and the memory soon overflows.
SMALL = replace(
    SHIPPED,
    steps=8,
    training_sentences=40,
    validation_sentences=20,
    epsilon_steps=30,
    width=8,
    memory_capacity=300,
    updates_per_step=1,
    batch_size=16,
    sync_every=5,
    validate_every=4,
)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def write_config(path, config, **changes):
    path.write_text(yaml.safe_dump(asdict(config) | changes))
    return str(path)


def state_of(trainer):
    return {
        name: asdict(part) if name == "exploration" else part.state_dict()
        for name, part in trainer.parts().items()
    }


def last_saved(folder):
    return waypost.open(folder).latest.load()


def script_validation(monkeypatch, scores):
    remaining = iter(scores)
    monkeypatch.setattr(Trainer, "validate", lambda self: next(remaining))


@pytest.mark.usefixtures("unwarned")
def test_it_learns_to_translate_sentences_it_never_saw(tmp_path):
    untrained = Trainer(SHIPPED)
    seen = {tuple(row) for row in untrained.loader.dataset.tensors[0].tolist()}
    assert seen.isdisjoint(map(tuple, untrained.validation[0].tolist()))
    before = untrained.validate()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (command,) = blocks("examples/translation/README.md", "sh")
    printed = shell(command.code, tmp_path)
    after = waypost.open(tmp_path / "runs" / "translation").best.metrics
    assert before["bleu"] < 5 and after["bleu"] > 80
    assert after["loss"] < before["loss"] and after["perplexity"] < before["perplexity"]
    assert printed.count(" -> ") == 3


def test_the_rewards_of_a_sentence_sum_to_its_bleu_and_the_last_target_is_the_reward_alone():
    trainer = Trainer(SMALL)
    sources, references = make_pairs(60)
    outputs = torch.cat([references[:10], decode(trainer.policy, sources[10:], epsilon=1)])
    assert (outputs[:, -1] != END).any(), "some sentences should run out of room"
    batch = to_transitions(sources, outputs, references)
    sentence = (batch.position == 0).cumsum(0) - 1
    for index, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        score = sacrebleu.sentence_bleu(text(output.tolist()), [text(reference.tolist())]).score
        assert batch.reward[sentence == index].sum() == pytest.approx(score / 100, abs=1e-5)
        *inner, last = batch.done[sentence == index].tolist()
        assert last and not any(inner)
    targets = td_targets(trainer.target, batch, 0.5)
    assert_same(targets[batch.done], batch.reward[batch.done])
    following = trainer.target(batch.source, batch.last_word, batch.position).amax(1).roll(-1)
    torch.testing.assert_close(targets[~batch.done], (batch.reward + following / 2)[~batch.done])


def test_the_target_network_changes_only_at_a_sync():
    trainer = Trainer(SMALL)
    expected = trainer.target.values.weight.clone()
    for step in range(1, 12):
        trainer.learn(step)
        if step in (5, 10):
            expected = trainer.policy.values.weight.clone()
        assert torch.equal(trainer.target.values.weight, expected)
        assert torch.equal(trainer.policy.values.weight, expected) == (step in (5, 10))


@pytest.mark.usefixtures("unwarned")
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, folder):
    endless = write_config(tmp_path / "endless.yaml", SMALL, steps=10**9)
    command = [sys.executable, "-m", "examples.translation", folder, "--config", endless]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as job:
        try:
            while not (folder.exists() and len(waypost.open(folder).history) >= 2):
                assert job.poll() is None
                time.sleep(0.02)
        finally:
            job.kill()
    assert job.returncode == -signal.SIGKILL
    killed_at = waypost.open(folder).latest.step
    config = replace(SMALL, steps=killed_at + 13)
    train(config, folder)
    train(config, tmp_path / "whole")
    assert_same(last_saved(folder), last_saved(tmp_path / "whole"))


@pytest.mark.usefixtures("unwarned")
def test_a_run_that_stops_after_every_step_ends_with_the_same_bits(tmp_path, folder):
    for step in range(1, 12):
        train(replace(SMALL, steps=step), folder)
    train(replace(SMALL, steps=11), tmp_path / "whole")
    assert_same(last_saved(folder), last_saved(tmp_path / "whole"))


@pytest.mark.parametrize(("metric", "best"), [("loss", 1), ("perplexity", 2), ("bleu", 3)])
def test_each_metric_ranks_in_its_own_direction(folder, monkeypatch, metric, best):
    table = [(1, 5, 5), (5, 1, 5), (5, 5, 9), (9, 9, 1), (5, 5, 5), (5, 5, 5)]
    names = ("loss", "perplexity", "bleu")
    script_validation(monkeypatch, (dict(zip(names, row, strict=True)) for row in table))
    train(replace(SMALL, steps=6, validate_every=1, rank_by=metric, keep_best=1), folder)
    run = waypost.open(folder)
    assert run.best.step == best
    assert steps(run) == [best, 5, 6]


@pytest.mark.parametrize(
    "switches", ["", "optimizer", "scheduler", "data", "best", "optimizer scheduler data best"]
)
def test_a_reset_switch_resets_its_part_and_no_other(folder, switches):
    reset = switches.split()
    expected, fresh = state_of(train(SMALL, folder)), state_of(Trainer(SMALL))
    if "optimizer" in reset:
        expected["optimizer"]["state"] = {}
    if "scheduler" in reset:
        expected["scheduler"] = fresh["scheduler"]
        expected["optimizer"]["param_groups"][0]["lr"] = SMALL.learning_rate
    if "data" in reset:
        expected["batches"] = fresh["batches"]
    saved_rng = last_saved(folder)["rng"]["torch"]
    resumed = state_of(train(SMALL, folder, reset))  # No step is left to take.
    assert_same(resumed, expected)
    assert_same(torch.get_rng_state(), saved_rng)


@pytest.mark.parametrize("switch", [None, "optimizer", "scheduler", "data", "best"])
def test_only_a_reset_of_the_best_score_lets_a_worse_one_lead(tmp_path, monkeypatch, switch):
    script_validation(monkeypatch, ({"bleu": score} for score in (90, 10, 30, 20, 10, 10)))
    folder, config = tmp_path / "run", replace(SMALL, validate_every=1, keep_best=1)
    for last_step, reset in [(2, None), (3, switch), (6, None)]:
        path = write_config(tmp_path / "config.yaml", config, steps=last_step)
        main([str(folder), "--config", path, *(["--reset", reset] if reset else [])])
    run = waypost.open(folder)
    assert run.best.step == (3 if switch == "best" else 1)
    assert 1 in steps(run), "the earlier best must not be lost"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank_by": "accuracy"}, "rank_by must be one of loss, perplexity, bleu, not 'accuracy'"),
        ({"rank_by": ["bleu"]}, "rank_by must be one of"),
        ({"steps": 0}, "steps must be a whole number of at least 1, not 0"),
        ({"batch_size": 1.5}, "batch_size must be a whole number"),
        ({"sync_every": True}, "sync_every must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"discount": 1.1}, "discount must be a number from 0 to 1, not 1.1"),
        ({"epsilon_end": None}, "epsilon_end must be a number from 0 to 1"),
        ({"learning_rate": "fast"}, "learning_rate must be a number above 0, not 'fast'"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number above 0"),
        ({"training_sentences": 10**6}, "must add up to at most 10000"),
        ({"setps": 5}, "'setps' is no setting"),
        ("seed: 0", "add a value for steps, "),
        ("seed: [", "line 1"),
        ("", "must hold lines such as"),
        (None, "No such file"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(tmp_path, folder, changes, message):
    path = tmp_path / "bad.yaml"
    if isinstance(changes, dict):
        write_config(path, SMALL, **changes)
    elif changes is not None:
        path.write_text(changes)
    with pytest.raises(SystemExit, match=f"(?s)bad.yaml: .*{message}"):
        main([str(folder), "--config", str(path)])
    assert not folder.exists()


def test_a_rate_may_be_written_with_an_exponent(tmp_path):
    path = tmp_path / "config.yaml"
    write_config(path, SMALL, learning_rate="1e-3")
    assert "learning_rate: 1e-3" in path.read_text()
    assert read_config(path).learning_rate == 0.001

"""A job that a drill finds fault with is exact once the drill's advice is followed."""

import contextlib
import errno
import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import waypost
from support import cli, faults
from support.drills import drill, drill_text, forked, forking, start_drill

JOB = """
import os, random, sys, time
sys.modules.setdefault("torch", None)  # A resume would otherwise import it.
import waypost
random.seed(0)
state, metrics, extra = {{"total": 0}}, {{}}, {{}}
run = waypost.Run({folder})
run.track(state=state)
{build}
{track}
{resume}
{start}
for step in {steps}:
    state["total"] += step
    {train}
    {save}
    {end}
"""
SOUND = {
    **dict.fromkeys(["build", "track", "start", "train", "end"], ""),
    "folder": "'run'",
    "resume": "checkpoint = run.resume()",
    "steps": "range(run.step + 1, 5)",
    "save": "run.due(step) and run.save(step, metrics, extra)",
}


def write_job(home, **changes):
    (home / "train.py").write_text(JOB.format(**SOUND | changes))
    return [sys.executable, "train.py"]


def causes_of(home, command, result, *options, saves=2):
    return " ".join(drill(home, command, result, *options, saves=saves)["causes"])


def case(name, advice, flaw, *remedies, result="not exact", saves=2):
    """`flaw` changes the sound job, and each remedy changes the flawed one."""
    return pytest.param(advice, flaw, remedies, result, saves, id=name)


def moved_before_resume(name, advice, line, **rest):
    return case(name, advice, {"start": line, **rest}, {"start": "", "track": line})


def prefetching(name, build, fetch):
    pending = f"pending = {{'batch': {fetch}}}"
    return case(
        f"prefetch from {name}",
        "one step ahead.*at the start of its own step, or track the pending batch",
        {
            "build": build,
            "start": pending,
            "train": f"state['total'] += pending['batch']; pending['batch'] = {fetch}",
        },
        {"start": "", "train": f"state['total'] += {fetch}"},
        {"start": "", "track": f"{pending}; run.track(pending=pending)"},
        saves=3,
    )


def unjudged(*args):
    return case(*args, result="cannot tell")


DRAW = "state['total'] += random.randrange(999)"
OWN_GENERATOR = "rng = random.Random(0); run.track(generator=rng)"
DATA = """
data = {"position": 0}
run.track(data=data)
def fetch():
    data["position"] += 1
    return data["position"]
"""
WEIGHTS = "import numpy as np; weights = np.ones(2); run.track(weights=weights)\n"
SCHEDULE = """
options = {"lr": 1.0}
class Scheduler:
    last_epoch = 0
    def step(self):
        self.last_epoch += 1
        options["lr"] /= 1 + self.last_epoch
    def state_dict(self):
        return vars(self)
    def load_state_dict(self, saved):
        vars(self).update(saved)
scheduler, warmup = Scheduler(), Scheduler()
run.track(options=options)
"""
SCHEDULED = {"build": SCHEDULE + "run.track(scheduler=scheduler)", "train": "scheduler.step()"}
SCHEDULER_ADVICE = r"Build and track every scheduler before resume\(\), and step it before save"
LOAD = "weights[:] = waypost.load('start.pt')['weights']"
LOAD_EARLY = r"Load starting weights before resume\(\)"
INIT = r"for a torch model, pass them as resume\(init=...\)"
TRACK_KEPT = {"track": "run.track(kept=kept)"}


def in_a_tracked_dict(flaw):
    """Moves the variable `seen` of a job into a dict, and tracks that."""
    train = re.sub(r"(?<!')\bseen\b", "kept['seen']", flaw["train"])
    return {"build": "kept = {'seen': 0}", "train": train, **TRACK_KEPT}


def counting(use):
    return {"build": "seen = 0", "train": f"seen += 8; {use}"}


AS_STATE = counting("extra['seen'] = seen")
COPIED = counting("state['seen'] = seen")
SUMMED = counting("state['total'] += seen")
AS_METRIC = counting("metrics['seen'] = seen")

STATE = [
    case(
        "a counter is passed as state",
        r"Read it back from the checkpoint that resume\(\) returns, or keep it in a tracked dict",
        AS_STATE,
        {"start": "seen = checkpoint.load()['seen'] if checkpoint else 0"},
        in_a_tracked_dict(AS_STATE),
    ),
    case(
        "a counter is copied",
        "keep that variable in a tracked dict",
        COPIED,
        in_a_tracked_dict(COPIED),
    ),
    moved_before_resume(
        "a value is reset", r"Set it before resume\(\)", "state['n'] = 0", train="state['n'] += 1"
    ),
    case("a counter is summed", "track what it comes from", SUMMED, in_a_tracked_dict(SUMMED)),
    case(
        "a value changes after the save",
        r"Change it only in a step, before save\(\)",
        {"end": "state['total'] += 1"},
        {"end": "", "train": "state['total'] += 1"},
    ),
    case(
        "a metric is a counter",
        "keep a number in a tracked dict",
        AS_METRIC,
        in_a_tracked_dict(AS_METRIC),
    ),
    case(
        "a metric is a running mean",
        r"Pass an object to run.track\(\)",
        {"build": "kept = []", "train": "kept.append(step); metrics['mean'] = sum(kept) / step"},
        TRACK_KEPT,
    ),
]
RANDOMNESS = [
    moved_before_resume(
        "something random is built late", r"after resume\(\); do that before", "random.random()"
    ),
    moved_before_resume(
        "the seed is late", r"Seed before resume\(\)", "random.seed(1)", train=DRAW
    ),
    case(
        "the generators are skipped",
        "take 'rng' out of skip",
        {"resume": "run.resume(skip=['rng'])", "train": DRAW},
        {"resume": "run.resume()"},
    ),
    moved_before_resume(
        "a first evaluation draws",
        r"a first evaluation, before resume\(\)",
        "[random.random() for _ in range(9)]",
        train=DRAW,
    ),
    case(
        "a sample follows the save",
        r"Make save\(\) the last thing in a step",
        {"train": DRAW, "end": "random.random()"},
        {"train": f"{DRAW}; random.random()", "end": ""},
    ),
    case(
        "a shuffle is drawn anew",
        r"Move that before resume\(\), or track what was drawn",
        {
            "build": OWN_GENERATOR,
            "start": "kept = rng.sample(range(99), 9)",
            "train": "state['total'] += kept[step]",
        },
        {"start": "", "track": "kept = rng.sample(range(99), 9)"},
        {
            "track": "kept = []; run.track(kept=kept)",
            "start": "kept[:] = kept or rng.sample(range(99), 9)",
        },
    ),
    prefetching("the global generator", "", "random.getrandbits(9)"),
    prefetching("a generator", OWN_GENERATOR, "rng.getrandbits(9)"),
    prefetching("the data", DATA, "fetch()"),
    case(
        "the position is worked out",
        "Let one tracked object.*count both epochs and batches",
        {"build": DATA, "start": "data['position'] = run.step * 9", "train": "fetch()"},
        {"start": ""},
    ),
]
UPDATES = [
    case(
        "a scheduler is not tracked",
        "or compute the rate from the step",
        {"build": SCHEDULE, "train": "scheduler.step()"},
        {"train": "options['lr'] = 1 / step"},
    ),
    case(
        "a scheduler steps after the save",
        SCHEDULER_ADVICE,
        SCHEDULED | {"train": "", "end": "scheduler.step()"},
        {"train": "scheduler.step()", "end": ""},
    ),
    moved_before_resume(
        "a scheduler is rebuilt", SCHEDULER_ADVICE, "scheduler.last_epoch = 0", **SCHEDULED
    ),
    case(
        "a second scheduler is not tracked",
        SCHEDULER_ADVICE,
        SCHEDULED | {"train": "scheduler.step(); warmup.step()"},
        {"track": "run.track(warmup=warmup)"},
    ),
    case(
        "a counter decides on the update",
        "Track it, or decide by the step",
        {"build": WEIGHTS + "kept = []", "train": "kept.append(0); weights += len(kept) % 2"},
        TRACK_KEPT,
        {"train": "weights += step % 2"},
    ),
    case(
        "weights are loaded late",
        LOAD_EARLY,
        {
            "build": WEIGHTS,
            "start": LOAD,
            "train": "weights *= 2",
        },
        {"start": "", "track": LOAD},
    ),
    moved_before_resume(
        "an average is made late",
        r"Make it before resume\(\)",
        "average[:] = weights",
        build=WEIGHTS + "average = np.zeros(2); run.track(average=average)",
        train="weights *= 2; average += (weights - average) / 4",
    ),
    case(
        "an average has a counter",
        "track the object that updates it",
        {
            "build": WEIGHTS + "average, kept = np.zeros(2), []; run.track(average=average)",
            "train": "weights *= 2; kept.append(0); average += (weights - average) / len(kept)",
        },
        TRACK_KEPT,
    ),
    case(
        "momentum is not tracked",
        r"The loss is the same.*Pass it to run.track\(\)",
        {
            "build": WEIGHTS + "kept = np.zeros(2)",
            "train": "metrics['loss'] = weights[0]; kept += weights; weights += kept",
        },
        TRACK_KEPT,
    ),
    case(
        "noise is not tracked",
        "Track each generator",
        {"build": WEIGHTS + "kept = random.Random(0)", "train": "weights += kept.random()"},
        TRACK_KEPT,
    ),
]
LATEST = "os.path.exists({}) and run.resume()"
NO_SOURCE = r"Call resume\(\) without a source"
BY_DUE = {"save": SOUND["save"]}
BY_RANGE = {"steps": SOUND["steps"]}
LOOPS = [
    case(
        "no resume",
        r"Call run.resume\(\) after run.track\(\)",
        {"resume": ""},
        {"resume": SOUND["resume"]},
    ),
    case(
        "no resume, and a failure",
        r"add run.resume\(\) after run.track\(\)",
        {"resume": "(run.path / 'samples').mkdir(exist_ok=run.step > 0)"},
        {"resume": "run.resume(); (run.path / 'samples').mkdir(exist_ok=run.step > 0)"},
    ),
    case(
        "a look in the real folder",
        "drop that check, or look in run.path",
        {"resume": LATEST.format("'run/latest.pt'")},
        {"resume": SOUND["resume"]},
        {"resume": LATEST.format("run.path / 'latest.pt'")},
    ),
    case(
        "a fixed source",
        f"{NO_SOURCE}. {LOAD_EARLY}",
        {"build": WEIGHTS, "resume": "run.resume('start.pt')", "train": "weights *= 2"},
        {"track": LOAD, "resume": SOUND["resume"]},
    ),
    case(
        "an older source",
        NO_SOURCE + ", which takes the newest",
        {"resume": "run.resume(1 if run.latest else 'latest')"},
        {"resume": SOUND["resume"]},
        saves=3,
    ),
    case(
        "a fixed first step",
        r"write `for step in range\(run.step",
        {"steps": "range(1, 5)"},
        BY_RANGE,
    ),
    case(
        "saves by a counter",
        r"a counter of its own, use run.due\(step\)",
        {"build": "kept = []", "save": "kept.append(0); len(kept) % 3 == 1 and run.save(step)"},
        BY_DUE,
    ),
    case(
        "an early end",
        r"runs out of epochs.*or over range\(run.step \+ 1",
        {"steps": "range(run.step + 1, 3 - run.step)"},
        BY_RANGE,
    ),
    case(
        "a late end",
        "End the loop at a fixed step",
        {"steps": "range(run.step + 1, run.step + 3)"},
        BY_RANGE,
        saves=3,
    ),
    case(
        "a new folder",
        "Give the run a fixed folder",
        {"folder": "f'run{os.getpid()}'"},
        {"folder": SOUND["folder"]},
    ),
    unjudged("no save", r"Call run.save\(step\) whenever run.due\(step\)", {"save": ""}, BY_DUE),
    unjudged(
        "one save",
        r"Save whenever run.due\(step\) is true, or let the job run for longer",
        {"save": "step % 4 or run.save(step)"},
        BY_DUE,
        {"steps": "range(run.step + 1, 9)"},
    ),
    unjudged(
        "saves by a file",
        r"a file that its last start wrote outside run.path. Save when run.due\(step\)",
        {
            "build": "os.makedirs(f'logs/{time.time_ns()}')",
            "save": "step % len(os.listdir('logs')) or run.save(step)",
        },
        BY_DUE,
    ),
    unjudged(
        "a log in the real folder",
        "through run.path",
        {"start": "open('run/log', 'a')"},
        {"start": "open(run.path / 'log', 'a')"},
    ),
    unjudged(
        "a mark outside the run",
        "left something behind outside run.path",
        {"start": "run.step or open('begun', 'x')"},
        {"start": "run.step or open(run.path / 'begun', 'x')"},
    ),
    unjudged(
        "no seed",
        r"numpy.random.seed\(0\).*numpy.random.default_rng\(0\).*Not seeded now: 'rng.numpy'",
        {
            "build": WEIGHTS + "weights += np.random.rand() + np.random.default_rng().random()",
            "train": "weights *= 2",
        },
        {
            "build": WEIGHTS
            + "np.random.seed(0); weights += np.random.rand() + np.random.default_rng(0).random()"
        },
    ),
    unjudged(
        "a seed from the clock",
        "reads neither the clock nor a file",
        {"build": "random.seed(time.time_ns())", "train": "state['total'] += random.random()"},
        {"build": ""},
    ),
]


TORCH_BUILD = """
import torch
from torch.utils.data import DataLoader, IterableDataset

class Noisy(list):
    rng = random.Random(0)
    def __getitem__(self, index):
        return index + self.rng.random()

class Counting(list):
    reads = 1
    def __getitem__(self, index):
        self.reads += 1
        return self.reads // len(self)

class Told(list):
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __getitem__(self, index):
        return self.epoch + 1

class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(99))
    def state_dict(self):
        return {}
    def load_state_dict(self, state):
        pass

class Shuffled(IterableDataset):
    seed = 0
    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(99), 99))

def learn(batch):
    optimizer.zero_grad()
    model(batch.float()).sum().backward()
    optimizer.step()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
data = range(8)
run.track(model=model)
"""
IN_BATCHES = "batches = waypost.Batches(DataLoader(data, 2)); run.track(batches=batches)"
TRACK_OPTIMIZER = "run.track(optimizer=optimizer)"
TRACK_SCHEDULER = "run.track(scheduler=scheduler)"


def torch_job(*lines, **changes):
    build = "\n".join([TORCH_BUILD, *lines])
    return {"build": build, "track": IN_BATCHES, "train": "learn(next(batches))", **changes}


def in_torch(name, advice, flaw, *remedies, saves=2):
    return case(name, advice, torch_job(TRACK_OPTIMIZER) | flaw, *remedies, saves=saves)


def before_batches(line):
    return {"track": f"{line}; {IN_BATCHES}"}


SHUFFLING = "loader = DataLoader(data, 2, shuffle=True)"
OVER_BATCHES = {
    "track": f"{SHUFFLING}; batches = waypost.Batches(loader, 2); run.track(batches=batches)",
    "steps": "(step for step, state['batch'] in enumerate(batches, run.step + 1))",
    "train": "learn(state.pop('batch'))",
}
ANNEALING = "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)"
TORCH = [
    in_torch(
        "no optimizer",
        re.escape(f"Track it, as in {TRACK_OPTIMIZER}"),
        torch_job(),
        before_batches(TRACK_OPTIMIZER),
    ),
    in_torch(
        "no scheduler",
        re.escape(f"Track it, as in {TRACK_SCHEDULER}"),
        before_batches(ANNEALING) | {"train": "learn(next(batches)); scheduler.step()"},
        before_batches(f"{ANNEALING}; {TRACK_SCHEDULER}"),
    ),
    in_torch(
        "eval mode",
        r"calls model.train\(\) again",
        {"end": "model.eval()"},
        {"end": "model.eval(); model.train()"},
    ),
    in_torch(
        "a plain loader",
        r"Loop over waypost.Batches\(loader\) and track it",
        {"track": SHUFFLING, "start": "batches = iter(loader)"},
        OVER_BATCHES | {"start": ""},
    ),
    in_torch(
        "an early end",
        r"Loop over a tracked waypost.Batches\(loader, epochs\)",
        {"steps": "range(run.step + 1, 5 if not run.step else 0)"},
        OVER_BATCHES,
    ),
    in_torch(
        "a dataset's own generator",
        "Have it draw from the global generators",
        before_batches("data = Noisy(range(8))"),
        before_batches("data = Noisy(range(8)); Noisy.rng = random"),
    ),
    in_torch(
        "a dataset that counts its epochs",
        "take the epoch from set_epoch",
        before_batches("data = Counting(range(2))"),
        before_batches("data = Told(range(2))"),
    ),
    in_torch(
        "a state_dict that says too little",
        "set that to None",
        before_batches("data = Stream()"),
        before_batches("data = Stream(); data.state_dict = None"),
    ),
    in_torch(
        "a shuffle whose seed changes",
        "Give each shuffle a seed",
        before_batches("data = Shuffled(); data.seed = len(run.checkpoints)"),
        before_batches("data = Shuffled()"),
    ),
    in_torch(
        "a model is loaded late",
        INIT,
        {
            "start": "model.load_state_dict(waypost.load('start.pt')['model'])",
            "train": "learn(torch.ones(2))",
            "track": "optimizer.param_groups[0]['momentum'] = 0; model.eval()",
        },
        {"start": "", "resume": "run.resume(init='start.pt')"},
    ),
    in_torch(
        "a model's fixed source",
        f"{NO_SOURCE}.*{INIT}",
        {"resume": "run.resume('start.pt', only=['model'])"},
        {"resume": "run.resume(init='start.pt')"},
    ),
]


@contextlib.contextmanager
def judging(folder, prepare):
    """Yields a function that drills a job. Many remedies lead to one job, which is drilled once."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 8)).state_dict()
    start = {"state": {"total": 0}, "weights": np.full(2, 7.0), "model": model}

    @functools.cache
    def judge(source, result, saves):
        home = Path(tempfile.mkdtemp(dir=folder))
        waypost.save(start, home / "job" / "start.pt")
        return drill(home, forked(home / "job", source), result, saves=saves)

    with forking(folder, prepare):
        yield lambda changes, *rest: judge(JOB.format(**SOUND | changes), *rest)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    # A new process would seed NumPy from the system.
    prepare = "import numpy.random, waypost; os.register_at_fork(after_in_child=numpy.random.seed)"
    with judging(tmp_path_factory.mktemp("jobs"), prepare) as function:
        yield function


@pytest.fixture(scope="module")
def judge_torch(tmp_path_factory):
    # The first optimizer imports most of torch.
    prepare = "import numpy.random, torch, waypost; torch.optim.SGD([torch.ones(1)], 1).step()"
    with judging(tmp_path_factory.mktemp("jobs"), prepare) as function:
        yield function


def assert_mended(judge, advice, flaw, remedies, result, saves):
    causes = " ".join(judge(flaw, result, saves)["causes"])
    assert re.search(advice, causes), causes
    for remedy in remedies:
        assert judge(flaw | remedy, "exact", saves)["restarts"] > 0


CASE = ("advice", "flaw", "remedies", "result", "saves")


@pytest.mark.parametrize(CASE, [*STATE, *RANDOMNESS, *UPDATES, *LOOPS])
def test_each_remedy_makes_a_job_exact(judge, advice, flaw, remedies, result, saves):
    assert_mended(judge, advice, flaw, remedies, result, saves)


@pytest.mark.parametrize(CASE, TORCH)
def test_each_remedy_makes_a_torch_job_exact(judge_torch, advice, flaw, remedies, result, saves):
    assert_mended(judge_torch, advice, flaw, remedies, result, saves)


def test_a_job_gets_its_input_through_the_command_that_is_shown(tmp_path):
    causes = causes_of(tmp_path, write_job(tmp_path, build="input()"), "cannot tell")
    shown = re.search("as in: (sh -c '.*?')", causes)[1]
    (tmp_path / "input").write_text("yes\n")
    drill(tmp_path, shlex.split(shown.replace("python", f'"{sys.executable}"')), "exact", saves=2)


def test_the_command_goes_where_the_example_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    write_job(tmp_path)
    example = cli("drill", status=2).stderr.partition("as in: ")[2]
    _, *arguments = shlex.split(example.replace("python", shlex.quote(sys.executable)))
    assert "bit for bit" in cli(*arguments).stdout


@pytest.mark.parametrize(
    ("flaw", "advice"),
    [
        ({"resume": "sys.argv[1:] and run.resume()"}, "add it to the command"),
        (
            {"folder": "(sys.argv[1:] or [f'run{os.getpid()}'])[0]"},
            "pass one in the command",
        ),
    ],
    ids=["a flag", "a folder"],
)
def test_a_job_is_exact_with_one_more_argument(tmp_path, flaw, advice):
    command = write_job(tmp_path, **flaw)
    assert advice in causes_of(tmp_path, command, "not exact")
    drill(tmp_path, [*command, "given"], "exact", saves=2)


def test_an_order_from_a_set_repeats_under_the_variable_that_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    command = write_job(tmp_path, build="state['total'] = int(''.join({*map(str, range(99))}))")
    setting = re.search(r"set (\w+=\d+)", causes_of(tmp_path, command, "cannot tell"))[1]
    drill(tmp_path, ["env", setting, *command], "exact", saves=2)


def test_a_launcher_that_hands_the_named_variable_on_is_drilled(tmp_path):
    command = shlex.join(write_job(tmp_path))
    launcher = 'env -i LD_LIBRARY_PATH="$LD_LIBRARY_PATH" PYTHONPATH="$PYTHONPATH"'
    causes = causes_of(tmp_path, ["sh", "-c", f"{launcher} {command}"], "cannot tell")
    name = re.search(r"drops the variable (\w+)", causes)[1]
    drill(tmp_path, ["sh", "-c", f'{launcher} {name}="${name}" {command}'], "exact", saves=2)


def test_a_slow_job_gets_more_time_or_saves_when_it_is_due(tmp_path):
    cold_cache = "os.path.exists('cache') or (time.sleep(1.1), open('cache', 'x'))"
    command = write_job(tmp_path, build=cold_cache)
    assert "raise --timeout" in causes_of(tmp_path, command, "cannot tell", "--timeout", 1)
    drill(tmp_path, command, "exact", "--timeout", 60, saves=2)

    endless = {"steps": "range(run.step + 1, 10**18)"}
    command = write_job(tmp_path, **endless, save="step % 10**15 or run.save(step)")
    assert "save when run.due(step)" in causes_of(tmp_path, command, "cannot tell", "--timeout", 1)
    drill(tmp_path, write_job(tmp_path, **endless), "exact", saves=2)


def test_a_drill_covers_what_it_did_not_once_its_notes_are_followed(judge):
    def notes(saves=2, **changes):
        return " ".join(judge(changes, "exact", saves)["notes"])

    def epochs_of(batches):
        return {"train": f"state['epoch'] = step // {batches}"}

    assert "raise --saves, or use less data" in notes(**epochs_of(3))
    assert "An epoch ended" in notes(3, **epochs_of(3))
    assert "An epoch ended" in notes(**epochs_of(2))
    assert "the loop changes it in place" in notes(start="state = dict(state)")
    assert "in place" not in notes()


def drill_in(scratch, home, command, saves=2):
    """Returns the status and the text of a drill whose TMPDIR is `scratch`."""
    with start_drill(home, command, "--saves", saves, scratch=scratch) as process:
        text = process.stdout.read()
    return process.returncode, text


def test_a_drill_runs_in_another_place_than_a_missing_one(tmp_path, monkeypatch):
    command = write_job(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    assert "set TMPDIR to another place" in cli("drill", "--", *command, status=2).stderr
    drill(tmp_path, command, "exact", saves=2)


def test_a_drill_without_room_runs_on_a_larger_disk_or_with_fewer_saves(tmp_path, mount):
    command = write_job(tmp_path, build="state['padding'] = bytes(1 << 20)")
    small = mount("tmpfs", "size=4m")
    assert "a larger disk, or lower --saves" in drill_in(small, tmp_path, command, saves=4)[1]
    drill(tmp_path, command, "exact", saves=4)
    status, text = drill_in(small, tmp_path, command)
    assert status == 0, text


def test_a_drill_that_cannot_keep_a_checkpoint_runs_in_another_place(tmp_path, mount):
    command = write_job(tmp_path, build="state['padding'] = bytes(3 << 20)")
    small = mount("tmpfs", "size=4m")  # It takes the save, but no copy of it.

    def without_hard_links():
        faults.refuse(["link", "linkat"], errno.EPERM)
        text = drill_in(small, tmp_path, command)[1]
        assert "could not keep a checkpoint; set TMPDIR to another place" in text
        drill(tmp_path, command, "exact", saves=2)

    faults.in_child(without_hard_links)


def test_a_job_in_a_container_is_drilled_in_a_folder_that_both_see(tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    hide = f'mount -t tmpfs waypost-test {shlex.quote(os.fspath(hidden))} && exec "$@"'
    container = ["unshare", "--mount", "sh", "-c", hide, "container"]
    if subprocess.run([*container, "true"], capture_output=True).returncode != 0:
        pytest.skip("a mount namespace needs root")
    command = [*container, *write_job(tmp_path)]
    assert "set TMPDIR to a folder that both see" in drill_in(hidden, tmp_path, command)[1]
    drill(tmp_path, command, "exact", saves=2)


def test_the_least_that_a_drill_asks_for_is_taken(tmp_path):
    saves, timeout_s = (
        re.search(r"at least (\d+)", cli("drill", flag, 0, "--", "true", status=2).stderr)[1]
        for flag in ("--saves", "--timeout")
    )
    report = drill(tmp_path, ["true"], "cannot tell", "--timeout", timeout_s, saves=saves)
    assert report["summary"].startswith("The job ")


def test_a_long_section_is_whole_with_the_flag_that_is_named(tmp_path):
    command = write_job(tmp_path, train="metrics.update({n: os.getpid() for n in 'abcdefghij'})")
    assert "more, which --json lists" in drill_text(tmp_path, command, "--saves", 2, status=0)
    left_out = drill(tmp_path, command, "exact", saves=2)["left_out"]
    assert {f"metrics.{name}" for name in "abcdefghij"} <= set(left_out)

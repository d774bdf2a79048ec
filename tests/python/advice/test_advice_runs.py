"""The advice on a run's arguments, folder and mirror works when it is followed once."""

import errno
import fcntl
import multiprocessing
import os
import pathlib
import re
import shutil
import signal
import struct
import sys
import time
import warnings

import pytest
import torch

import waypost
from support import ROOT, cli, damage, flip, run_python, save_losses, steps
from support.advice import arguments_in, error_of, warning_of
from support.faults import child, in_child
from waypost import Best, BusyError, DamagedError, Last, Run, UsageError
from waypost._mirror import calls


class Config:
    def __init__(self):
        self.rate = 0.1


def example_in(message):
    text = re.search(r"(?:such as|an example is|or(?= \[)) (\[.*?\]|\{.*?\}|'.*?')", message)[1]
    return eval(text, vars(waypost).copy())


# Each has a keyword of `Run`, what makes a wrong value, the advice, and what makes the advised one.
ARGUMENTS = [
    ("keep", list, "pass None", lambda _: None),
    ("keep", list, "to keep the newest", example_in),
    ("keep", lambda: 3, "such as", example_in),
    ("keep", lambda: Best(1, "", "min"), "such as", lambda text: Best(1, example_in(text), "min")),
    ("filename", lambda: "model.pt", "an example is", example_in),
    ("filename", lambda: "{step}.safetensors", "use '.pt'", lambda _: "{step}.pt"),
    ("max_staging_bytes", lambda: -1, "0 makes every save wait", lambda _: 0),
    ("stop_on", lambda: signal.SIGKILL, "SIGUSR1", lambda _: [signal.SIGTERM, signal.SIGUSR1]),
    ("config", Config, r"pass vars\(config\)", lambda _: vars(Config())),
]


@pytest.mark.parametrize(("keyword", "wrong", "advice", "right"), ARGUMENTS)
def test_a_run_takes_the_value_that_it_advises(folder, keyword, wrong, advice, right):
    message = error_of((TypeError, UsageError), advice, lambda: Run(folder, **{keyword: wrong()}))
    with Run(folder, **{keyword: right(message)}) as run:
        assert run.save(1, {"val_loss": 1}).wait().step == 1


def test_a_run_without_keep_keeps_all(folder):
    error_of(UsageError, "to keep all, leave keep out", Last, 0)
    with Run(folder) as run:
        save_losses(run, [1, 2])
    assert steps(run) == [1, 2]


def test_metrics_are_taken_in_the_form_that_is_shown(run):
    run.save(1, example_in(error_of(TypeError, "metrics must be", run.save, 1, 0.3))).wait()
    run.report(1, example_in(error_of(UsageError, "no metrics", run.report, 1, {})))
    assert run.latest.metrics == {"val_loss": 0.3}


def test_a_value_that_is_no_metric_is_saved_as_state(run):
    error_of(TypeError, "to save as state=", run.save, 1, {"words": ["a"]})
    assert run.save(1, state={"words": ["a"]}).wait().load()["words"] == ["a"]


def test_a_wait_without_a_limit_ends(run):
    pending = run.save(1)
    error_of(UsageError, "pass None", run.wait, -1)
    run.wait(None)
    assert pending.done()


@pytest.mark.parametrize("name", ["step", "rng", "", "taken", "a.b"])
def test_another_name_is_tracked_after_one_was_refused(run, name):
    run.track(taken=[])
    error_of(UsageError, "choose another|cannot hold a dot", run.track, {name: [1]})
    run.track(another=[1])
    assert run.save(1).wait().load()["another"] == [1]


@pytest.mark.parametrize(("source", "step"), [("latest", 4), (1, 2)])
def test_a_save_before_the_newest_succeeds_after_either_resume(folder, source, step):
    with Run(folder) as run:
        save_losses(run, [1, 2, 3])
    with Run(folder) as run:
        error_of(UsageError, r"Call resume\(\).*resume\(step\) to rewind", run.save, 2)
        run.resume(source)
        assert run.save(run.step + 1).wait().step == step


def test_a_best_rule_that_is_added_later_finds_the_best(folder):
    with Run(folder) as run:
        save_losses(run, [1, 2])
        error_of(UsageError, "add one to keep", run.resume, "best")
        error_of(UsageError, "needs a Best rule in keep", run.is_best, {"loss": 0})
    with Run(folder, keep=Best(1, "loss", "min")) as run:
        assert run.resume("best").step == 1 and run.is_best({"loss": 0})


def test_retiring_begins_once_the_metric_is_passed(folder):
    with Run(folder, keep=Best(1, "score", "max")) as run:
        warning_of("pass it to save or report", save_losses, run, [1, 2, 3])
        run.save(4, {"score": 1}).wait()
        assert steps(run) == [4]


def test_a_plot_is_made_as_advised(run):
    pytest.importorskip("matplotlib")
    run.save(1).wait()
    error_of(UsageError, "pass them to save or report", run.plot)
    run.report(1, dict.fromkeys("abcdefg", 1))
    metric = re.search("'(.*)'", warning_of(r"plot\(metric\)", run.plot))[1]
    assert [each.get_ylabel() for each in run.plot(metric).axes] == [metric]


def test_a_busy_run_can_be_looked_at_and_opens_once_its_process_is_stopped(folder):
    opened = multiprocessing.Event()

    def train():
        with Run(folder) as run:
            run.save(1, wait=True)
            opened.set()
            time.sleep(120)

    with child(train) as process:
        assert opened.wait(60)
        message = error_of(BusyError, "Stop that process.*use waypost.open", Run, folder)
        assert steps(waypost.open(folder)) == [1]
        assert int(re.search(r"in process (\d+)", message)[1]) == process.pid
    with Run(folder) as run:
        assert run.resume().step == 1


def train(folder, *numbers, **options):
    with Run(folder, **options) as run:
        run.track(weights=torch.ones(100))
        return [run.save(step).wait().path for step in numbers]


def resume(folder, *source, **options):
    with Run(folder, **options) as run:
        run.track(weights=torch.zeros(100))
        checkpoint = run.resume(*source)
        return checkpoint and checkpoint.step


def test_a_run_whose_checkpoints_are_all_damaged_resumes_from_a_restored_copy(folder):
    paths = train(folder, 1, 2)
    copy = paths[1].read_bytes()
    for each in paths:
        damage(each)
    message = error_of(DamagedError, "Restore a copy of one", resume, folder)
    assert "another step" not in message  # None would serve.
    paths[1].write_bytes(copy)
    assert resume(folder) == 2


def test_a_run_starts_over_once_its_damaged_checkpoints_are_moved_away(folder, tmp_path):
    paths = train(folder, 1, 2)
    for each in paths:
        damage(each)
    error_of(DamagedError, "move them away to start over", resume, folder)
    for each in paths:
        shutil.move(each, tmp_path)
    assert resume(folder) is None
    assert train(folder, 1)[0].exists()


@pytest.mark.parametrize("from_mirror", [False, True])
def test_another_step_resumes_where_the_named_one_is_damaged(folder, tmp_path, from_mirror):
    options = {"mirror": tmp_path / "mirror"} if from_mirror else {}
    *_, last = train(folder, 1, 2, **options)
    damage(options.get("mirror", folder) / last.name)
    folder = tmp_path / "elsewhere" if from_mirror else folder
    message = error_of(DamagedError, "name another step", resume, folder, 2, **options)
    assert "start over" not in message  # A new run has no step 2 either.
    assert resume(folder, 1, **options) == 1


@pytest.mark.parametrize("restores", [False, True])
def test_a_damaged_mirror_is_restored_or_exchanged(folder, tmp_path, restores):
    mirror, elsewhere = tmp_path / "mirror", tmp_path / "elsewhere"
    (path,) = train(folder, 1, mirror=mirror)
    damage(mirror / path.name)
    error_of(DamagedError, "Restore a copy.*an empty mirror", resume, elsewhere, mirror=mirror)
    if restores:
        shutil.copy(path, mirror)
    found = resume(elsewhere, mirror=mirror if restores else tmp_path / "empty")
    assert found == (1 if restores else None)


def rename(path):
    return path.rename(path.with_name("final.pt"))


def rewrite(path):
    torch.save(torch.load(path), path)
    return path


@pytest.mark.parametrize("change", [rename, rewrite])
@pytest.mark.parametrize("numbers", [[2], [1, 2]])
def test_a_file_that_was_passed_over_resumes_by_its_path(folder, change, numbers):
    path = change(train(folder, *numbers)[-1])
    assert path.name in warning_of("pass its path to resume", resume, folder)
    with Run(folder) as run:
        run.track(weights=(weights := torch.zeros(100)))
        assert run.resume(path).step == 2 and weights.all()


def test_a_bare_state_dict_in_a_new_runs_folder_gives_the_starting_weights(folder):
    folder.mkdir()
    torch.save((old := torch.nn.Linear(1, 1)).state_dict(), path := folder / "model.pt")
    with Run(folder) as run:
        run.track(model=(new := torch.nn.Linear(1, 1)))
        warning_of("as init if it holds only weights", run.resume)
        warning_of("starting a new run", run.resume, init=path)
    assert new.weight == old.weight


def test_a_link_comes_back_once_the_file_in_its_place_is_moved_away(folder, tmp_path):
    with Run(folder) as run:
        (folder / "latest.pt").write_text("notes")
        warning_of("move it away to get the link back", save_losses, run, [1])
        shutil.move(folder / "latest.pt", tmp_path)
        assert run.save(2).wait().path == (folder / "latest.pt").resolve()


def test_a_url_serves_as_the_mirror_of_a_folder(folder, tmp_path):
    url = f"file://{tmp_path}/my mirror"
    train(folder, 1, **arguments_in(error_of(UsageError, "pass mirror=", Run, url)))
    error_of(UsageError, "in the run's own folder", waypost.open(url).pin, 1)
    assert waypost.open(folder).pin(1).pinned


def test_a_url_that_pathlib_has_spoiled_works_as_a_string(folder, tmp_path):
    url = f"file://{tmp_path}/mirror"
    error_of(UsageError, "as a string", Run, folder, mirror=pathlib.Path(url))
    train(folder, 1, mirror=url)
    assert steps(waypost.open(url)) == [1]


@pytest.mark.parametrize("advice", ["leave it out", "without the chain", "choose another place"])
def test_a_mirror_works_under_the_url_that_is_advised(folder, tmp_path, advice):
    url = f"file://{tmp_path}/a::b" if "chain" in advice else f"file://{tmp_path}/mirror"
    prefix = "dir::" if "chain" in advice else "simplecache::"
    error_of(UsageError, advice, Run, folder, mirror=folder if "place" in advice else prefix + url)
    train(folder, 1, mirror=url)
    assert steps(waypost.open(url)) == [1]


@pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")
def test_an_upload_that_failed_is_made_by_opening_and_closing(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "PAUSES_S", (0, 0))
    arguments = {"mirror": tmp_path / "disk" / "mirror", "keep": Last(2)}
    error_of(OSError, "with the same arguments, and close it", train, folder, 1, **arguments)
    arguments["mirror"].mkdir(parents=True)
    Run(folder, **arguments).close()
    assert resume(tmp_path / "elsewhere", **arguments) == 1


@pytest.mark.filterwarnings("ignore:the mirror .* is falling behind")
def test_a_folder_and_a_mirror_of_different_runs_go_on_either_way(folder, tmp_path):
    mirror = tmp_path / "mirror"
    train(tmp_path / "first", 5, mirror=mirror)
    train(folder, 1)
    error_of(Exception, "in an empty folder.*an empty mirror", resume, folder, mirror=mirror)
    assert resume(tmp_path / "empty folder", mirror=mirror) == 5
    assert resume(folder, mirror=tmp_path / "empty mirror") == 1


@pytest.mark.parametrize("machine", ["run", "elsewhere"])
def test_a_journal_that_is_damaged_behind_a_url_is_repaired_as_advised(tmp_path, folder, machine):
    arguments = {"mirror": f"file://{tmp_path}/mirror", "keep": Best(1, "loss", "min")}
    with Run(folder, **arguments) as run:
        save_losses(run, [1])
        run.report(1, {"loss": 0.125})
        save_losses(run, [0.5], first=2)
    journal = tmp_path / "mirror" / ".waypost" / "journal"
    flip(journal, journal.read_bytes().index(b"0.125") + 2)
    advice = "Resume the run with this mirror, report them again, run 'waypost repair' on the run's"
    warning_of(advice, lambda: waypost.open(arguments["mirror"]).best)
    with warnings.catch_warnings(), Run(tmp_path / machine, **arguments) as run:
        warnings.filterwarnings("ignore", ".*journal' is damaged")
        run.resume()
        run.report(1, {"loss": 0.125})
        cli("repair", run.path)
    assert waypost.open(arguments["mirror"]).best.step == 1


def test_a_pipe_is_saved_to_as_an_open_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match=r"pass an open file to waypost\.save") as caught:
        waypost.save_async({"a": 1}, pipe).wait()
    assert caught.value.errno == errno.ESPIPE
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pipe.open("wb") as writer:
            waypost.save({"a": 1}, writer)
        (tmp_path / "copy.pt").write_bytes(reader.read())
    assert waypost.load(tmp_path / "copy.pt") == {"a": 1}


def test_each_extra_that_a_message_names_exists():
    table = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]\n")[2]
    extras = re.findall(r"^(\w+) =", table.partition("\n\n")[0], re.MULTILINE)
    source = "".join(each.read_text() for each in (ROOT / "python").rglob("*.py"))
    named = re.findall(r"pip install '?waypost\[(\w+)\]", source)
    assert named and set(named) <= set(extras)
    assert "pip install waypost[" not in source  # zsh would take the brackets for a pattern.


@pytest.mark.parametrize("call", ["pending.wait", "run.wait", "run.close"])
def test_a_wait_that_timed_out_succeeds_when_it_is_repeated(run, call):
    with open(run.path / ".waypost" / "locks", "r+") as locks:  # No commit ends under this lock.
        fcntl.fcntl(locks, fcntl.F_OFD_SETLKW, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 1, 1, 0))
        wait = eval(call, {"run": run, "pending": run.save(1)})
        error_of(TimeoutError, "so wait again", wait, 0.01)
    wait(60)
    assert steps(waypost.open(run.path)) == [1]


@pytest.mark.parametrize("way", ["a flag", "stop_on"])
def test_a_signal_in_a_resume_leads_to_a_save_as_advised(folder, way):
    class Signalled:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            signal.raise_signal(signal.SIGUSR1)

    def start(handler=None, **options):
        with Run(folder, **options) as run:
            run.track(signalled=Signalled())
            if handler:
                signal.signal(signal.SIGUSR1, lambda *_: handler(run))
            run.resume()
            if run.due(run.step + 1, last=run.step == 0) or flags:
                run.save(run.step + 1)

    def job():
        start()
        error_of(UsageError, "only set a flag, as stop_on does", start, lambda run: run.save(9))
        start(flags.append) if way == "a flag" else start(stop_on=signal.SIGUSR1)

    flags = []
    in_child(job)
    assert steps(waypost.open(folder)) == [1, 2]


def test_data_that_is_too_large_for_the_config_is_tracked(folder):
    words = ["word" * 250] * 16_000
    error_of(waypost.Error, "track large data instead", Run, folder, config={"words": words})
    with Run(folder) as run:
        run.track(words=words)
        assert run.save(1).wait().load()["words"] == words


def test_a_step_resumes_where_there_is_no_best(folder):
    train(folder, 1, 2)
    error_of(UsageError, "no Best rule; name a step", resume, folder, "best")
    assert resume(folder, 1) == 1


def test_retiring_begins_once_the_rule_is_corrected(folder):
    with Run(folder, keep=Best(1, "los", "min")) as run:
        warning_of("or correct the rule", save_losses, run, [1, 2, 3])
    with Run(folder, keep=Best(1, "loss", "min")) as run:
        run.resume()
        save_losses(run, [4, 5], first=4)
        assert steps(run) == [1, 2, 3, 5]  # Only prune removes what other rules have saved.


def test_a_path_that_looks_like_a_url_is_taken_once_it_is_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error_of(UsageError, "as an absolute one", Run, path := pathlib.Path("exp:/run"))
    train(path.absolute(), 1)
    assert resume(path.absolute()) == 1


def test_a_file_in_text_mode_is_opened_as_advised(path):
    with open(path, "w") as file:
        message = error_of((TypeError, UsageError), "text mode", waypost.save, [1], file)
    to_read, to_write = re.findall(r"'(\w+)'", message)
    with open(path, to_write) as file:
        waypost.save([1], file)
    with open(path, to_read) as file:
        assert waypost.load(file) == [1]


def test_a_file_inside_a_folder_is_loaded(tmp_path, path):
    waypost.save([1], path)
    error_of(IsADirectoryError, "name one inside this folder", waypost.load, tmp_path)
    assert waypost.load(path) == [1]


def resizing(tensor):
    class Resizing:
        def __reduce__(self):
            tensor.untyped_storage().resize_(0)
            return dict, ()

    return Resizing()


def freed(_):
    (tensor := torch.ones(2)).untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda _: lambda: 0, "'state.odd'.*Leave it out, or save plain data in its place"),
        (freed, "'state.odd'.*or leave it out"),
        (resizing, "Take that out of its __getstate__ or __reduce__, or save plain data"),
    ],
)
def test_a_value_that_cannot_be_saved_is_left_out_or_replaced(path, make, advice):
    state = {"weights": (weights := torch.ones(2)), "odd": make(weights)}
    error_of((TypeError, UsageError), advice, waypost.save, {"state": state}, path)
    for mended in ({}, {"odd": {"rate": 1}}):
        waypost.save({"state": mended | {"weights": torch.ones(2)}}, path)
        assert list(waypost.load(path)["state"]) == [*mended, "weights"]


@pytest.mark.skipif(not hasattr(torch, "bits8"), reason="this torch lacks bits8")
def test_a_dtype_that_numpy_lacks_loads_with_torch(path):
    waypost.save(torch.ones(2, dtype=torch.uint8).view(torch.bits8), path)
    error_of(waypost.Error, "load this file with torch", waypost.load, path, framework="numpy")
    assert waypost.load(path, framework="torch").view(torch.uint8).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("hidden", "advice", "comes_back"),
    [
        (["torch", "ml_dtypes"], "needs the ml_dtypes package for bfloat16; install", "ml_dtypes"),
        (["torch", "numpy"], "needs torch or NumPy; install one of them", "numpy"),
    ],
)
def test_a_file_loads_once_the_package_that_it_needs_is_there(path, hidden, advice, comes_back):
    """A name that is None in `sys.modules` fails to import, as one that is not installed does."""
    code = """
        import sys
        path, comes_back, *hidden = sys.argv[1:]
        sys.modules.update(dict.fromkeys(hidden))
        import waypost
        try:
            waypost.load(path)
        except Exception as error:
            print(error)
        del sys.modules[comes_back]
        print(waypost.load(path).sum())
    """
    pytest.importorskip("ml_dtypes")
    waypost.save(torch.ones(2, dtype=torch.bfloat16), path)
    message, total = run_python(code, path, comes_back, *hidden).stdout.splitlines()
    assert advice in message and float(total) == 2


def test_a_plot_is_made_once_matplotlib_is_there(run, monkeypatch):
    pytest.importorskip("matplotlib")
    save_losses(run, [1])
    with monkeypatch.context() as without:
        for name in ["matplotlib", *(each for each in sys.modules if "matplotlib." in each)]:
            without.setitem(sys.modules, name, None)
        error_of(ImportError, "pip install matplotlib", run.plot)
    assert [each.get_ylabel() for each in run.plot().axes] == ["loss"]


def test_what_has_no_constructor_comes_from_the_call_that_is_named(run, path):
    torch.save(Config(), path)
    made = {
        r"call waypost\.open": [waypost.open(run.path)],
        "save_async and Run.save": [waypost.save_async(1, path.with_stem("other")), run.save(1)],
        "unknown='opaque'": [waypost.load(path, unknown="opaque")],
    }
    for kind in (waypost.RunView, waypost.Pending, waypost.Opaque):
        message = error_of(TypeError, "has no constructor", kind)
        (objects,) = [each for advice, each in made.items() if re.search(advice, message)]
        assert all(isinstance(each, kind) for each in objects)

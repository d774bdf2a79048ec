"""One driver for each shape of checkpoint, so that a test can treat all shapes alike.

A driver plays one job after another in a folder. Each save stores a `number`, by which a resume
shows which save it got. A *key* is the path of one of a checkpoint's files, relative to the folder.
"""

import contextlib
import copy
import functools
import math
from concurrent.futures import Future
from unittest import mock

import torch

import waypost
import waypost.compat
import waypost.distributed
from waypost import Best, Last

# Every stored tensor holds these bytes, which tell a test where its data lies.
MARK = b"marked"
_MARKED_ZERO = int.from_bytes(bytes(2) + MARK, "little")


class Numbered:
    """Stands for a model or an optimizer."""

    def __init__(self, number=0):
        self.weight = torch.full((4,), _MARKED_ZERO + number)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"].clone()


def number_in(*states):
    """The number that all these state dicts were saved with."""
    (value,) = {value for state in states for value in state["weight"].tolist()}
    return value - _MARKED_ZERO


class Shape:
    """What the drivers share. Each also has `open`, `save`, `resume`, `load`, `close` and `keys`.

    `keys(name)` lists the key that holds the record last. `resume` returns the name and the number
    of what it loaded, or None if there is no checkpoint.
    """

    has_links = False

    def __init__(self, folder):
        self.folder = folder
        self.model, self.optimizer = Numbered(), Numbered()

    def become(self, number):
        self.model.weight = self.optimizer.weight = Numbered(number).weight
        self.optimizer.weight = self.optimizer.weight.clone()

    def number(self):
        return number_in(self.model.state_dict(), self.optimizer.state_dict())

    def key_of_copy(self, key, nth):
        """Where a user might put a copy of that file, in the same folder."""
        return f"backup{nth}-{key.replace('.waypost/groups/', '')}"

    @contextlib.contextmanager
    def running(self, keep):
        self.open(keep)
        try:
            yield
        finally:
            self.close()


class Uploads:
    """Makes a mirror's uploads punctual and cheap. No other part of a driver uses private names."""

    @staticmethod
    def wait(run, start=False):
        """Lets those under way end, or a new round of them. Only `close` does so in public."""
        mirror = run._mirror
        with mirror._changed:
            if start:
                mirror.notify()
            mirror._changed.wait_for(lambda: not (mirror._requests or mirror._busy))

    @staticmethod
    def without_threads():
        """Each call to fsspec gets a thread in case it hangs, which takes longer than the call."""

        def at_once(work):
            future = Future()
            try:
                future.set_result(work())
            except OSError as error:
                future.set_exception(error)
            return future

        patches = contextlib.ExitStack()
        for module in ("calls", "bucket"):
            patches.enter_context(mock.patch(f"waypost._mirror.{module}.in_thread", at_once))
        return patches


class SingleFiles(Shape):
    """`waypost.Run`."""

    has_links, suffix, run_class = True, ".pt", waypost.Run

    def __init__(self, folder, mirror=None):
        super().__init__(folder)
        self.mirror = mirror

    def name(self, step):
        return f"step-{step:08d}{self.suffix}"

    def keys(self, name):
        return [name]

    def key_of_copy(self, key, nth):
        return self.name(9000 + nth) + "".join(key.partition("/")[1:])

    def open(self, keep):
        self.run = self.run_class(self.folder, keep=keep or None, mirror=self.mirror)
        self.run.track(model=self.model)

    def number(self):
        return number_in(self.model.state_dict())

    def save(self, number, step, metrics, pin=False):
        self.become(number)
        # The uploader would poll for the end of a background save, which makes a story slow.
        return self.run.save(step, metrics, pin=pin, wait=bool(self.mirror)).wait().path.name

    def resume(self, source="latest"):
        checkpoint = self.run.resume(source, skip=["rng"])
        return checkpoint and (checkpoint.path.name, self.number())

    def load(self, name):
        return self.resume(self.folder / name)

    def close(self):
        self.run.close()


class DistributedFolders(SingleFiles):
    """`waypost.distributed.Run`, on one rank."""

    suffix, run_class = "", waypost.distributed.Run

    def keys(self, name):
        return [f"{name}/{file}" for file in ("__0_0.distcp", ".metadata", ".waypost-record")]


@functools.cache
def _training_arguments():
    """Made once, since that takes longer than many saves."""
    from transformers import TrainingArguments

    return TrainingArguments("unused", report_to="none", use_cpu=True)


class TrainerFolders(Shape):
    """`waypost.transformers`, called as a Trainer does, around files like the Trainer's.

    `Last(n)` stands for `save_total_limit`, and `Best` for `metric_for_best_model`.
    """

    def name(self, step):
        return f"checkpoint-{step}"

    def keys(self, name):
        files = ("model.safetensors", "optimizer.pt", "trainer_state.json", ".waypost-record")
        return [f"{name}/{file}" for file in files]

    def open(self, keep):
        from transformers import TrainerState

        from waypost.transformers import SealCheckpoints

        self.ranking = next((rule for rule in keep if isinstance(rule, Best)), None)
        self.args = args = copy.copy(_training_arguments())
        args.output_dir = str(self.folder)
        args.save_total_limit = next((rule.n for rule in keep if isinstance(rule, Last)), None)
        if self.ranking:
            args.metric_for_best_model = self.ranking.metric
            args.greater_is_better = self.ranking.mode == "max"
        self.state, self.callback = TrainerState(), SealCheckpoints()
        self.callback.on_train_begin(args, self.state, None)

    @property
    def best(self):
        """The name of the folder that the Trainer takes for its best, or an empty one."""
        return (self.state.best_model_checkpoint or "").rpartition("/")[2]

    def save(self, number, step, metrics, pin=False):
        from safetensors.torch import save_file

        state, path = self.state, self.folder / self.name(step)
        state.global_step, state.log_history = step, [{**metrics, "step": step}]
        self.callback.on_step_end(self.args, state, None)
        self._note_best(metrics, path)
        self.become(number)
        path.mkdir(exist_ok=True)
        save_file(self.model.state_dict(), path / "model.safetensors", {"format": "pt"})
        torch.save(self.optimizer.state_dict(), path / "optimizer.pt")
        state.save_to_json(path / "trainer_state.json")
        self.callback.on_save(self.args, state, None)
        if pin:
            waypost.open(self.folder).pin(path)
        return path.name

    def _note_best(self, metrics, path):
        if self.ranking and self.ranking.metric in metrics:
            sign, score = 1 if self.ranking.mode == "min" else -1, metrics[self.ranking.metric]
            to_beat = math.inf if self.state.best_metric is None else sign * self.state.best_metric
            if sign * score < to_beat:
                self.state.best_metric, self.state.best_model_checkpoint = score, str(path)

    def resume(self):
        from waypost.transformers import latest_checkpoint

        path = latest_checkpoint(self.folder)
        return path and self.load(path.rpartition("/")[2])

    def load(self, name):
        """What `resume_from_checkpoint` does with a path."""
        from safetensors.torch import load_file

        path = self.folder / name
        self.model.load_state_dict(load_file(path / "model.safetensors"))
        self.optimizer.load_state_dict(torch.load(path / "optimizer.pt", weights_only=True))
        self.state = self.state.load_from_json(path / "trainer_state.json")
        return name, self.number()

    def close(self):
        self.callback.on_train_end(self.args, self.state, None)


class CompatGroups(Shape):
    """`waypost.compat.Checkpoint`. `Last(n)` stands for `max_n`, and a save has no metrics."""

    def name(self, step):
        return f"e{step:03d}"

    def keys(self, name):
        return [f"model_net_{name}.pth", f"opt_net_{name}.pth", f".waypost/groups/{name}"]

    def _helper(self, max_n):
        helper = waypost.compat.Checkpoint(self.folder, max_n)
        helper.add_model("net", self.model, self.optimizer)
        return helper

    def open(self, keep):
        self.helper = self._helper(next((rule.n for rule in keep if isinstance(rule, Last)), 0))

    def save(self, number, step, metrics, pin=False):
        self.become(number)
        self.helper.checkpoint(self.name(step))
        if pin:
            waypost.open(self.folder).pin(self.folder / self.name(step))
        return self.name(step)

    def save_as_the_original_did(self, number, step):
        for key in self.keys(self.name(step))[:-1]:
            torch.save(Numbered(number).state_dict(), self.folder / key)
        return self.name(step)

    def resume(self):
        """The helper has no resume, so a script loads the newest suffix that it can."""
        self.helper.add_checkpoints()
        every = self._helper(max_n=0)
        every.add_checkpoints()
        for suffix in reversed(every.checkpoints):
            with contextlib.suppress(waypost.DamagedError):
                return self.load(suffix)
        if any(self.folder.glob(".waypost/groups/*")):
            raise waypost.DamagedError("no suffix loads")
        return None

    def load(self, name):
        assert self.helper.load(name)
        return name, self.number()

    def close(self):
        del self.helper


SHAPES = [SingleFiles, DistributedFolders, TrainerFolders, CompatGroups]

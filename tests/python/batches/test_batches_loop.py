"""`Batches` as the loop and the run see it."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, IterDataPipe

import waypost
from support import assert_same, run_python
from support.batches import Noisy, Stream, loader_of, record, seed_globals
from waypost import Batches, MismatchError, UsageError


def train(folder, stop_after=None, epochs=3, workers=0, **options):
    """The README's loop. It is seeded alike only when new, so a resume owes all to the file."""
    seed_globals(waypost.open(folder).latest.step if folder.exists() else 0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(5, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    batches = Batches(loader_of(Noisy(), 3, workers, shuffle=True, **options), epochs)
    with waypost.Run(folder, every=1, keep=waypost.Last(1)) as run:
        run.track(model=model, optimizer=optimizer, batches=batches)
        run.resume()
        for step, batch in enumerate(batches, run.step + 1):
            optimizer.zero_grad()
            model(torch.tensor(batch, dtype=torch.float64)).square().mean().backward()
            optimizer.step()
            if run.due(step, last=batches.done):
                run.save(step)
            if step == stop_after:
                break
    return torch.load(folder / "latest.pt", weights_only=True)


def test_a_run_stopped_at_every_step_ends_in_the_same_checkpoint(tmp_path):
    for step in range(1, 10):
        workers = step % 3
        last = train(tmp_path / "stopped", step, workers=workers, persistent_workers=workers == 2)
    assert last["step"] == 9
    assert_same(last, train(tmp_path / "unbroken"))


def test_a_finished_run_stays_finished_until_it_gets_more_epochs(tmp_path):
    finished = train(tmp_path / "extended", epochs=2)
    for epochs in (2, 1):
        assert_same(train(tmp_path / "extended", epochs=epochs), finished)
    assert_same(train(tmp_path / "extended", epochs=3), train(tmp_path / "unbroken", epochs=3))


def test_the_members_describe_the_batch_last_yielded():
    batches = Batches(loader_of(range(3), 2), 2)
    assert (len(batches), batches.epoch, batches.ends_epoch, batches.done) == (4, 0, False, False)
    assert [each[:4] for each in record(batches)] == [
        ([0, 1], 0, False, False),
        ([2], 0, True, False),
        ([0, 1], 1, False, False),
        ([2], 1, True, True),
    ]
    assert (len(batches), batches.epoch, batches.done, list(batches)) == (4, 1, True, [])


def test_without_epochs_it_goes_on_for_ever():
    batches = Batches(loader_of(range(2), 2))
    assert record(batches, 50)[-1][:4] == ([0, 1], 49, True, False) and batches
    with pytest.raises(TypeError, match="for ever"):
        len(batches)


@pytest.mark.parametrize("dataset", [[], Stream(0)], ids=["map-style", "iterable"])
def test_an_empty_loader_never_spins(dataset):
    batches = Batches(loader_of(dataset), 3)
    assert list(batches) == [] and batches.done
    with pytest.raises(UsageError, match="no batch in epoch 0"):
        next(Batches(loader_of(dataset)))
    assert Batches(loader_of(range(3)), 0).done


@pytest.mark.parametrize("dataset", [Noisy(), Stream()], ids=["map-style", "iterable"])
def test_another_loop_goes_on_after_a_break(dataset):
    unbroken, batches = (Batches(loader_of(dataset, workers=1), 2, seed=1) for _ in range(2))
    assert record(batches, 2) + record(batches, 2) + record(batches) == record(unbroken)


def test_a_batch_that_fails_is_tried_again():
    failures = [KeyboardInterrupt, None, OSError, None]

    def collate(samples):
        if failures and (failure := failures.pop()):
            raise failure
        return samples

    batches = Batches(loader_of(Noisy(), shuffle=True, collate_fn=collate), 2, seed=1)
    seen = []
    for failure in (OSError, KeyboardInterrupt):
        with pytest.raises(failure):
            seen.extend(batches)
    assert [*seen, *batches] == list(Batches(loader_of(Noisy(), shuffle=True), 2, seed=1))


def test_workers_persist_if_asked_to_and_end_with_the_batches():
    before = set(multiprocessing.active_children())

    def make(is_persistent):
        options = {"collate_fn": lambda _: os.getpid(), "persistent_workers": is_persistent}
        return Batches(loader_of(range(2), 1, 1, **options), 3)

    kept = make(True)
    assert (len(set(kept)), len(set(make(False)))) == (1, 3)
    next(make(True))
    assert set(multiprocessing.active_children()) <= before


def test_the_users_loader_is_unchanged_and_usable(folder):
    def make():
        return loader_of(range(8), 4, 1, shuffle=True, generator=torch.Generator().manual_seed(1))

    loader = make()
    before, batches = dict(vars(loader)), Batches(loader, 2)
    with waypost.Run(folder, stop_on=[signal.SIGUSR1]) as run:
        run.track(batches=batches)
        next(batches)
        assert vars(loader) == before and list(loader) == list(make())


def signal_this_worker(samples):
    os.kill(os.getpid(), signal.SIGUSR1)
    return samples


@pytest.mark.parametrize("dataset", [range(4), Stream(4)], ids=["map-style", "iterable"])
@pytest.mark.parametrize("is_tracked", [True, False])
def test_its_workers_outlive_the_stop_signals(folder, dataset, is_tracked):
    batches = Batches(loader_of(dataset, 2, 1, collate_fn=signal_this_worker), 2)
    with waypost.Run(folder, stop_on=[signal.SIGUSR1]) as run:
        run.track(batches=batches) if is_tracked else run.protect(batches)
        assert len(list(batches)) == 4


def resumed_with(folder, loader, **options):
    """Saves after six samples of epoch 1, and then resumes with that loader."""
    saved, batches = Batches(loader_of(range(12), 3)), Batches(loader)
    with waypost.Run(folder) as run:
        run.track(batches=saved)
        record(saved, 6)
        if run.latest is None:
            run.save(6)
    with waypost.Run(folder) as run:
        run.track(batches=batches)
        run.resume(**options)
    return batches


@pytest.mark.parametrize(
    ("loader", "reason", "following"),
    [
        (loader_of(range(12), 2), "batch size was 3 and is now 2", [6, 7]),
        (loader_of(range(12), 4), "batch size was 3 and is now 4", [4, 5, 6, 7]),
        (loader_of(range(20), 3), "length was 12 and is now 20", [6, 7, 8]),
    ],
)
def test_a_changed_loader_is_refused_and_both_remedies_work(folder, loader, reason, following):
    with pytest.raises(MismatchError, match=rf"{reason}.*strict=False.*skip=\['batches'\]"):
        resumed_with(folder, loader)
    with pytest.warns(UserWarning, match=f"'batches' is not exact.*{reason}"):
        batches = resumed_with(folder, loader, strict=False)
    assert (next(batches), batches.epoch) == (following, 1)
    batches = resumed_with(folder, loader, skip=["batches"])
    assert (next(batches)[0], batches.epoch) == (0, 0)


def test_a_dataset_that_has_shrunk_past_the_position_starts_the_next_epoch(folder):
    with pytest.warns(UserWarning, match="length was 12 and is now 3"):
        batches = resumed_with(folder, loader_of(range(3)), strict=False)
    assert (next(batches), batches.epoch) == ([0, 1, 2], 2)


def test_a_length_that_follows_the_epoch_is_no_change():
    class Growing(Noisy):
        def set_epoch(self, epoch):
            self.length = 4 + 3 * epoch

    unbroken = record(Batches(loader_of(Growing(), shuffle=True), 3))
    resumed = Batches(loader_of(Growing(), shuffle=True), 3)
    resumed.load_state_dict(unbroken[2][-1])
    assert len(unbroken) == 2 + 3 + 4 and record(resumed) == unbroken[3:]


def test_skipping_the_seed_keeps_the_place_in_a_new_order(folder):
    def job(seed, **options):
        batches = Batches(loader_of(range(30), shuffle=True), seed=seed)
        with waypost.Run(folder) as run:
            run.track(batches=batches)
            run.resume(**options)
            batch = next(batches)
            run.save(run.step + 1)
        return batch

    first, second = (list(Batches(loader_of(range(30), shuffle=True), 1, seed=n)) for n in (1, 2))
    assert [job(1), job(2), job(2, skip=["batches.seed"])] == [first[0], first[1], second[2]]


def test_a_failed_resume_leaves_the_batches_where_they_were(folder):
    class Refusing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise OSError("not today")

    batches = Batches(loader_of(range(9)))
    with waypost.Run(folder) as run:
        run.track(batches=batches, other=Refusing())
        run.save(0).wait()
        next(batches)
        with pytest.raises(OSError, match="not today"):
            run.resume()
    assert next(batches) == [3, 4, 5]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda state: [], "it is a list"),
        (lambda state: {"_snapshot": {}}, "it lacks 'seed'"),
        (lambda state: state | {"batch": -1}, "its 'batch' is -1"),
        (lambda state: state | {"epoch": "2"}, "its 'epoch' is '2'"),
        (lambda state: state | {"snapshots": [7]}, "its 'snapshots' is"),
        (lambda state: state | {"streams": 1}, "was iterable and is now map-style"),
        (lambda state: state | {"batch_size": 2}, "batch size was 2 and is now 3"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, reason):
    batches = Batches(loader_of(range(9)))
    state = change(batches.state_dict())
    next(batches)
    with pytest.raises(MismatchError, match=reason):
        batches.load_state_dict(state)
    assert next(batches) == [3, 4, 5]


def test_what_cannot_be_resumed_is_refused_at_once(run):
    class Wrapping(DataLoader):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    class Configured(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, 2, collate_fn=sum)

    class Pipe(IterDataPipe):
        def __iter__(self):
            yield 1

    assert list(Batches(Configured(range(4)), 1)) == [1, 5]
    for loader, reason in (
        (Wrapping(range(4)), "Wrapping, which iterates in a way of its own. Pass a plain"),
        (DataLoader(Pipe()), "IterDataPipe"),
        ([1, 2], "takes a torch DataLoader, not list"),
    ):
        with pytest.raises(TypeError, match=reason):
            Batches(loader)
    with pytest.raises(UsageError, match="epochs cannot be -1"):
        Batches(Configured(range(4)), -1)
    with pytest.raises(TypeError, match="seed must be an integer"):
        Batches(Configured(range(4)), seed=0.5)
    with pytest.raises(TypeError, match=r"Track waypost\.Batches\(loader\)"):
        run.track(loader=Configured(range(4)))


def test_naming_batches_imports_no_torch():
    run_python("import sys; from waypost import Batches; assert 'torch' not in sys.modules")

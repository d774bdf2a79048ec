"""A file holds the device's tensors as they were at the call."""

import io
import threading
import time
from unittest import mock

import torch

import simulated_streams
import waypost
from device_case import (
    DEVICE,
    TYPE,
    DeviceCase,
    at_both_timings,
    backend,
    keep_busy,
    needs_simulation,
    start_training,
    state_of,
    train,
)
from waypost._devices import downloads


def make_tensors():
    matrix = torch.randn(1500, 1500, device=DEVICE)
    return {
        "matrix": matrix,
        "tied": matrix.detach(),
        "gaps": torch.randn(900, 2000, device=DEVICE).t()[1:, ::2],
        "channels last": torch.randn(4, 3, 5, 5, device=DEVICE).permute(0, 2, 3, 1),
        "odd": torch.randn(100_001, device=DEVICE).bfloat16()[1:],
        "scalar": torch.ones((), device=DEVICE),
        "empty": torch.ones(0, 2, device=DEVICE),
        "host": torch.randn(1000),
    }


# Each of these yields once the save has returned, and then yields what was saved.


def _by_save(state, path):
    yield waypost.save(state, path)
    yield torch.load(path, "cpu")


def _by_file_object(state, _):
    yield waypost.save(state, file := io.BytesIO())
    yield torch.load(io.BytesIO(file.getvalue()), "cpu")


def _by_save_async(state, path):
    yield (pending := waypost.save_async(state, path))
    yield torch.load(pending.wait(60), "cpu")


def _by_run(state, path):
    with waypost.Run(path) as run:
        yield (pending := run.save(1, state=state))
        yield torch.load(pending.wait(60).path, "cpu")


def _by_store(state, _):
    with waypost.SharedStore() as store:
        yield store.update({"state": state})
        yield store["state"]


class Saving(DeviceCase):
    @at_both_timings
    def test_a_save_sees_queued_work_and_none_that_follows(self):
        for way in (_by_save, _by_file_object, _by_save_async, _by_run, _by_store):
            tensors = make_tensors()
            keep_busy()
            for each in tensors.values():
                each += 1
            expected = {name: each.clone() for name, each in tensors.items()}
            steps = way(tensors, self.folder / way.__name__)
            next(steps)
            for each in tensors.values():
                each.zero_()
            (saved,) = steps
            self.assert_same({name: saved[name] for name in expected}, expected)
            self.assertEqual(saved["matrix"].data_ptr(), saved["tied"].data_ptr())

    @at_both_timings
    def test_training_may_run_on_a_stream_of_its_own(self):
        stream = backend.Stream(DEVICE)
        stream.is_side = False
        with backend.stream(stream), waypost.Run(self.folder, overlap=True) as run:
            model, optimizer = start_training(run)
            for step in (1, 2, 3):
                expected, pending = state_of(model=model, optimizer=optimizer), run.save(step)
                train(model, optimizer)
                self.assert_holds(pending, expected)

    @needs_simulation
    @at_both_timings
    def test_a_save_that_is_interrupted_in_its_wait_still_holds_the_state_at_the_call(self):
        tensor = torch.ones(1000, device=DEVICE)
        simulated_streams.settings.threads_may_go.clear()
        with waypost.Run(self.folder) as run:
            run.track(tensor=tensor)
            interrupted = mock.patch.object(
                downloads.Download, "wait", side_effect=KeyboardInterrupt
            )
            with interrupted, self.assertRaises(KeyboardInterrupt):
                run.save(1)
            tensor.zero_()
            simulated_streams.settings.threads_may_go.set()
        self.assertEqual(run.checkpoints[0].load("cpu")["tensor"].sum(), 1000)

    @needs_simulation
    def test_writing_starts_before_the_last_tensor_has_arrived(self):
        tensors = [torch.full((2 << 20,), float(each), device=DEVICE) for each in (1, 2, 3, 4)]
        wait_for, marks = downloads.wait_for, []

        def is_begun():
            scratch = [each for each in self.folder.iterdir() if each.is_file()]
            return any(b"\x00\x00\x80\x3f" * 64 in each.read_bytes() for each in scratch)

        def last_is_slow(mark):
            marks.append(mark)
            deadline = time.monotonic() + 60
            while len(marks) == len(tensors) and not is_begun():
                self.assertLess(time.monotonic(), deadline)
            wait_for(mark)

        with mock.patch.object(downloads, "wait_for", last_is_slow):
            path = waypost.save_async(tensors, self.folder / "file.pt").wait()
        self.assertEqual(len(marks), len(tensors))
        self.assert_same(torch.load(path, "cpu"), tensors)

    @needs_simulation
    def test_a_device_that_fails_costs_that_save_alone(self):
        with waypost.Run(self.folder) as run:
            run.track(tensor=torch.ones(1000, device=DEVICE))
            with mock.patch.object(downloads, "wait_for", side_effect=RuntimeError("ECC error")):
                pending = run.save(1)
            with self.assertRaisesRegex(waypost.Error, "step 1 was not saved.*ECC error"):
                pending.wait()
            run.save(2).wait()
            self.assertEqual([each.step for each in run.checkpoints], [2])


@needs_simulation
class Pinning(DeviceCase):
    def test_staging_is_pinned_once_ahead_of_the_first_save_and_freed_with_the_run(self):
        seen, before = self.simulate(), dict(simulated_streams.pinned)
        with waypost.Run(self.folder) as run:
            run.track(tensor=torch.ones((3 << 20) - 9000, device=DEVICE))
            run.due(1)
            run.wait()
            self.assertEqual(len(seen.pin_calls), 12)
            for step in (1, 2):
                run.save(step).wait()
            self.assertNotIn(threading.main_thread(), seen.pin_calls)
        self.assertLessEqual(simulated_streams.pinned.keys(), before.keys())

    def test_a_state_that_grows_before_the_first_save_is_prepared_for_again(self):
        seen, before = self.simulate(), dict(simulated_streams.pinned)
        with waypost.Run(self.folder) as run:
            run.track(state=(state := {"weights": torch.ones(3 << 20, device=DEVICE)}))
            run.due(1)
            state["moments"] = torch.ones((2 << 20) - 9000, device=DEVICE)
            run.due(2)
            run.wait()
            run.save(2)
            self.assertNotIn(threading.main_thread(), seen.pin_calls)
        with waypost.Run(self.folder / "closed at once") as run:
            run.track(state=state)
            run.due(1)
        self.assertLessEqual(simulated_streams.pinned.keys(), before.keys())

    def test_blocking_saves_and_publishes_share_one_pinned_ring(self):
        state, seen = [torch.ones(1 << 20, device=DEVICE)], self.simulate()
        waypost.save(state, self.folder / "file.pt")
        seen.pin_calls.clear()
        with waypost.SharedStore() as store:
            store.update({"a": state})
        waypost.save(state, self.folder / "file.pt")
        self.assertEqual(seen.pin_calls, [])

    def test_a_piece_that_cannot_be_pinned_costs_only_time_and_does_not_end_all_pinning(self):
        seen, tensor = self.simulate(largest_pin_bytes=1 << 19), torch.randn(600_000, device=DEVICE)
        with waypost.Run(self.folder) as run:
            run.track(tensor=tensor)
            before = len(simulated_streams.pinned)
            with self.assertWarnsRegex(UserWarning, "could not pin"):
                pending = run.save(1)
            self.assert_holds(pending, {"tensor": tensor})
            self.assertEqual(len(seen.pin_calls), 3)
            self.assertEqual(len(simulated_streams.pinned), before + 1)

    def test_work_on_one_device_gives_no_other_a_context(self):
        seen = self.simulate()
        with waypost.Run(self.folder, overlap=True, max_staging_bytes=1 << 20) as run:
            model, optimizer = start_training(run, f"{TYPE}:1")
            pending = run.save(1)
            train(model, optimizer)
            pending.wait().load()
            run.resume()
        self.assertEqual(seen.contexts, {1})

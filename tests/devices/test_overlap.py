"""`overlap=True` on a device: the file is the state at the call, or the save fails by name."""

import unittest
from unittest import mock

import torch

import simulated_streams
import waypost
from device_case import (
    DEVICE,
    IS_SIMULATED,
    TYPE,
    WIDTH,
    DeviceCase,
    at_both_timings,
    backend,
    backward,
    needs_hardware,
    needs_simulation,
    start_training,
    state_of,
    train,
)
from waypost._devices.staging import DeviceTensors


def watch_reports(reported):
    """Whenever the writer is told that more has arrived, `reported` gets a pair for each tensor so
    far: its place in the buffer, and a copy of what is there at that moment."""
    start_feeding = DeviceTensors.start_feeding

    def start_watched(self, memory, requests, arrival):
        host = torch.frombuffer(memory, dtype=torch.uint8)

        def advance(offset):
            places = [host[at : at + size] for *_, at, size in requests if at + size <= offset]
            reported.extend((place, place.clone()) for place in places)
            arrival.advance(offset)

        start_feeding(self, memory, requests, mock.Mock(wraps=arrival, advance=advance))

    return mock.patch.object(DeviceTensors, "start_feeding", start_watched)


class Overlap(DeviceCase):
    def open_run(self, kind=waypost.Run):
        return self.scope.enter_context(kind(self.folder, overlap=True))

    def save_and_train(self, run, model, optimizer, steps):
        """In the simulation, each transfer lasts for as long as the host will go on without it."""
        go = simulated_streams.settings.threads_may_go
        for step in steps:
            if step > 1:
                go.clear()
            expected, pending = state_of(model=model, optimizer=optimizer), run.save(step)
            train(model, optimizer, 2)
            go.set()
            self.assert_holds(pending, expected)
            run.wait()
            train(model, optimizer)

    @at_both_timings
    def test_each_file_is_the_state_at_its_call(self):
        run = self.open_run()
        self.save_and_train(run, *start_training(run), (1, 2, 3))

    @at_both_timings
    def test_a_save_goes_through_if_training_never_steps_again(self):
        run = self.open_run()
        model, optimizer = start_training(run)
        for step in (1, 2):
            train(model, optimizer)
            self.assert_holds(run.save(step), state_of(model=model, optimizer=optimizer))

    @at_both_timings
    def test_the_writer_is_told_only_of_bytes_that_have_arrived(self):
        """The file would show an early report only if the writer were quicker than the copy."""
        run, reported = self.open_run(), []
        model, optimizer = start_training(run)
        self.save_and_train(run, model, optimizer, [1])
        expected = state_of(model=model, optimizer=optimizer)
        with watch_reports(reported):
            self.assert_holds(run.save(2), expected)
        self.assertTrue(reported)
        self.assertTrue(all(place.equal(then) for place, then in reported))

    def test_a_distributed_run_overlaps_too(self):
        import waypost.distributed

        run = self.open_run(waypost.distributed.Run)
        model, optimizer = start_training(run)
        for step in (1, 2):
            expected, pending = state_of(model=model, optimizer=optimizer), run.save(step)
            train(model, optimizer)
            saved = pending.wait().load("cpu")
            self.assert_same({name: saved[name] for name in expected}, expected)
        if IS_SIMULATED:  # A real copy may be over before the breach.
            seen = self.simulate()
            seen.threads_may_go.clear()
            run.save(3)
            model[3].weight.detach().add_(1)
            seen.threads_may_go.set()
            self.assertRaisesRegex(ValueError, "'model.3.weight'.* changed", run.wait)

    @needs_hardware
    def test_a_fused_step_waits_too(self):
        run = self.open_run()
        self.save_and_train(run, *start_training(run, fused=True), (1, 2, 3))

    @unittest.skipIf(backend.device_count() < 2, "there is one device")
    @at_both_timings
    def test_a_model_may_span_devices_and_the_host(self):
        run, places = self.open_run(), (DEVICE, f"{TYPE}:1", "cpu")
        weights = [torch.randn(WIDTH, WIDTH, device=each, requires_grad=True) for each in places]
        optimizer = torch.optim.SGD(weights, 0.1)
        run.track(weights=weights, optimizer=optimizer)
        for step in (1, 2, 3):
            expected, pending = [each.detach().clone() for each in weights], run.save(step)
            for each in weights:
                each.grad = torch.ones_like(each)
            optimizer.step()
            self.assert_holds(pending, {"weights": expected})

    @needs_simulation
    def test_after_the_first_save_the_stream_waits_and_the_host_does_not(self):
        run = self.open_run()
        model, optimizer = start_training(run)
        self.save_and_train(run, model, optimizer, [1])
        seen = self.simulate()
        seen.threads_may_go.clear()
        expected, pending = state_of(model=model, optimizer=optimizer), run.save(2)
        backward(model)
        optimizer.step()
        self.assertEqual(seen.host_waits, 0)
        self.assertFalse(pending.done())
        seen.threads_may_go.set()
        self.assert_holds(pending, expected)

    @needs_simulation
    def test_a_breach_fails_that_save_by_name_and_no_other(self):
        breaches = {
            "one element": lambda tensor: tensor.detach()[7, 9].add_(1),
            "one element through data": lambda tensor: tensor.data[7, 9].add_(1),
            "signs through data": lambda tensor: tensor.data.neg_(),
            "top bits through data": lambda tensor: tensor.data.view(torch.float64).neg_(),
            "rows through data": lambda tensor: tensor.data.copy_(tensor.data.flip(0)),
            "the last element through data": lambda tensor: tensor.data[-1, -1].add_(1),
            "transposed": lambda tensor: tensor.detach().copy_(tensor.detach().t().clone()),
        }
        for name, breach in breaches.items():
            seen = self.simulate()
            with self.subTest(name), waypost.Run(self.folder / name, overlap=True) as run:
                model, optimizer = start_training(run)
                seen.threads_may_go.clear()
                run.save(1)
                breach(model[3].weight)
                seen.threads_may_go.set()
                train(model, optimizer)
                message = "step 1 was not saved: 'model.3.weight' changed"
                self.assertRaisesRegex(ValueError, message, run.wait)

                expected, pending = state_of(model=model, optimizer=optimizer), run.save(2)
                breach(model[3].weight)  # It is copied at once from now on.
                self.assert_holds(pending, expected)
                self.assertEqual([each.step for each in run.checkpoints], [2])

    @needs_simulation
    def test_a_faulty_first_copy_is_made_again_and_later_saves_block(self):
        run, seen = self.open_run(), self.simulate()
        seen.garbles_copies = True
        model, optimizer = start_training(run)
        expected, pending = state_of(model=model, optimizer=optimizer), run.save(1)
        train(model, optimizer)
        self.assert_holds(pending, expected)
        with self.assertWarnsRegex(UserWarning, "differed from the sums"):
            run.wait()
        expected, pending = state_of(model=model, optimizer=optimizer), run.save(2)
        model[3].weight.detach().add_(1)
        self.assert_holds(pending, expected)

    @needs_simulation
    def test_an_optimizer_that_a_graph_may_replay_is_copied_at_once(self):
        run = self.open_run()
        model, optimizer = start_training(run)
        optimizer.param_groups[0]["capturable"] = True
        expected, pending = state_of(model=model), run.save(1)
        model[3].weight.detach().add_(1)
        self.assert_holds(pending, expected)

"""Loads and resumes put values on a device, in the memory that is there, with no spare copy."""

import gc
import itertools
import unittest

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
    keep_busy,
    make_model,
    needs_hardware,
    on_host,
    start_training,
    state_of,
    train,
)

LIMITS = {"whole": None, "streamed": 1}
MATRIX_BYTES = WIDTH * WIDTH * 4


class Assigning:
    def __init__(self):
        self.value = torch.randn(WIDTH, WIDTH, device=DEVICE)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Copying(Assigning):
    def load_state_dict(self, state):
        self.value.copy_(state["value"])


class Clearing(Assigning):
    def load_state_dict(self, state):
        self.value.zero_().add_(state["value"])


class Refusing(Assigning):
    is_refusing = False

    def load_state_dict(self, state):
        if self.is_refusing:
            self.is_refusing = False
            raise OSError("refused")


class WrappingAdam(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)


class Loading(DeviceCase):
    def save_tensors(self):
        matrix = torch.randn(300, 301)
        state = {
            "matrix": matrix,
            "rows": matrix[5:],
            "parameter": torch.nn.Parameter(torch.randn(3, 4).t()),
            "many": [torch.randn(1000 + each).half() for each in range(60)],
            "flag": torch.tensor(True),
            "empty": torch.ones(0, 3),
        }
        waypost.save(state, self.folder / "file.pt")
        return state, self.folder / "file.pt"

    @at_both_timings
    def test_a_load_to_the_device_gives_the_values_and_takes_no_more_room(self):
        state, path = self.save_tensors()
        keep_busy()
        torch.randn(300, 301, device=DEVICE).add_(1)  # Its memory is freed while it is in use.
        loaded = waypost.load(path, map_location=DEVICE)
        self.assert_same(loaded, state)
        self.assertEqual(str(loaded["empty"].device), DEVICE)
        self.assertEqual(loaded["rows"].data_ptr(), loaded["matrix"][5:].data_ptr())
        self.assertIs(type(loaded["parameter"]), torch.nn.Parameter)

    @at_both_timings
    def test_damage_is_found_on_the_way_to_the_device_and_leaves_no_copy_under_way(self):
        _, path = self.save_tensors()
        data = bytearray(path.read_bytes())
        data[300_000] ^= 1
        path.write_bytes(data)
        with self.assertRaisesRegex(waypost.DamagedError, "'matrix'"):
            waypost.load(path, map_location=DEVICE)
        self.assertTrue(simulated_streams.are_side_streams_idle())


class Resuming(DeviceCase):
    @at_both_timings
    def test_a_new_process_goes_on_exactly(self):
        with waypost.Run(self.folder) as run:
            model, optimizer = start_training(run)
            run.save(1)
        train(model, optimizer, 2)
        expected = state_of(model=model, optimizer=optimizer)
        for limit in LIMITS.values():
            model = make_model()
            optimizer = torch.optim.Adam(model.parameters())
            with waypost.Run(self.folder, max_staging_bytes=limit) as run:
                run.track(model=model, optimizer=optimizer)
                keep_busy()
                model[0].weight.detach().add_(1)
                run.resume()
            train(model, optimizer, 2)
            self.assert_same(state_of(model=model, optimizer=optimizer), expected)

    def test_everything_is_restored_in_the_memory_that_it_has_with_no_spare_copy(self):
        for (name, limit), kind in itertools.product(
            LIMITS.items(), (torch.optim.Adam, WrappingAdam)
        ):
            folder = self.folder / f"{name}-{kind.__name__}"
            with self.subTest(folder.name), waypost.Run(folder, max_staging_bytes=limit) as run:
                self.check_memory(run, kind)

    def check_memory(self, run, kind):
        model, rate = make_model(), torch.tensor(0.01, device=DEVICE)
        model[0].register_load_state_dict_post_hook(lambda *_: None)
        optimizer = kind(model.parameters(), lr=rate, foreach=False, capturable=not IS_SIMULATED)
        objects = {"model": model, "optimizer": optimizer, "a": Assigning(), "b": Copying()}
        arrays = {"alone": Copying().value, "in_dict": {"a": Copying().value}}
        run.track(objects | arrays)
        train(model, optimizer)

        def tensors():
            states = [each.state_dict() for each in objects.values()], arrays
            return [
                each for each in torch.utils._pytree.tree_leaves(states) if torch.is_tensor(each)
            ]

        def addresses():
            return [each.data_ptr() for each in tensors() if not each.is_cpu]

        expected, addresses_before = on_host(tensors()), addresses()
        run.save(1, wait=True)
        for each in tensors():
            each += 1
        gc.collect()
        before = backend.memory_allocated()
        backend.reset_peak_memory_stats()
        run.resume()
        self.assertLess(backend.max_memory_allocated() - before, MATRIX_BYTES // 2)
        self.assert_same(tensors(), expected)
        self.assertEqual(addresses(), addresses_before)
        self.assertIs(optimizer.param_groups[0]["lr"], rate)

    def test_an_object_that_clears_itself_before_it_loads_is_restored_too(self):
        for name, limit in LIMITS.items():
            with waypost.Run(self.folder / name, max_staging_bytes=limit) as run:
                run.track(buffer=(buffer := Clearing()))
                expected = state_of(buffer=buffer)
                run.save(1)
                buffer.value += 1
                run.resume()
                self.assert_same(state_of(buffer=buffer), expected)

    def test_a_tensor_that_other_code_holds_too_is_not_overwritten(self):
        ways = {"itself": lambda tensor: tensor, "detached": torch.Tensor.detach}
        for (name, limit), way in itertools.product(LIMITS.items(), ways):
            with waypost.Run(self.folder / name / way, max_staging_bytes=limit) as run:
                run.track(objects := {"a": Assigning(), "b": Assigning(), "c": Assigning()})
                expected = state_of(**objects)
                run.save(1)
                objects["a"].value = ways[way](objects["b"].value)
                untracked = [ways[way](objects["c"].value.fill_(1))]
                run.resume()
                self.assert_same(state_of(**objects), expected)
                self.assertEqual(untracked[0].sum().item(), WIDTH * WIDTH)

    def test_a_failure_leaves_everything_on_the_device_as_it_was(self):
        with waypost.Run(self.folder) as run:
            model, rate = make_model(), torch.tensor(0.01, device=DEVICE)
            options = {"lr": rate, "foreach": False, "capturable": not IS_SIMULATED}
            objects = {"model": model, "a": Assigning(), "b": Copying(), "c": Clearing()}
            objects["stock"] = torch.optim.Adam(model[0].parameters(), **options)
            objects["wrapping"] = WrappingAdam(model[3].parameters(), **options)
            objects["last"] = Refusing()
            run.track(objects)
            for step in (1, 2):
                train(model, objects["stock"])
                train(model, objects["wrapping"])
                for each in (rate, *(objects[name].value for name in "abc")):
                    each *= 2
                run.save(step)
            expected, objects["last"].is_refusing = state_of(**objects), True
            self.assertRaisesRegex(OSError, "refused", run.resume, 1)
            self.assert_same(state_of(**objects), expected)

    @unittest.skipIf(backend.device_count() < 2, "there is one device")
    def test_a_job_that_gets_another_device_goes_on_exactly(self):
        with waypost.Run(self.folder) as run:
            model, optimizer = start_training(run, f"{TYPE}:1")
            run.track(notes={"last": torch.ones(1, device=f"{TYPE}:1")})
            run.save(1)
        train(model, optimizer)
        expected, model, notes = state_of(model=model), make_model(), {}
        optimizer = torch.optim.Adam(model.parameters())
        with waypost.Run(self.folder) as run:
            run.track(model=model, optimizer=optimizer, notes=notes)
            run.resume()
            train(model, optimizer)
            self.assert_same(state_of(model=model), expected)
            self.assertEqual(str(notes["last"].device), DEVICE)

            model[3].to(f"{TYPE}:1")
            with self.assertWarnsRegex(UserWarning, r"another number .* skip=\['rng.\w+'\]"):
                run.resume()
            run.resume(skip=[f"rng.{TYPE}"])

    @needs_hardware
    def test_a_captured_step_goes_on_exactly_after_a_resume(self):
        with waypost.Run(self.folder) as run:
            rate = torch.tensor(0.01, device=DEVICE)
            model, optimizer = start_training(run, lr=rate, capturable=True)
            for each in model.parameters():
                each.grad = torch.ones_like(each)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            run.save(1, wait=True)
            graph.replay()
            expected = state_of(model=model, optimizer=optimizer)
            rate *= 5
            graph.replay()
            run.resume()
            graph.replay()
            self.assert_same(state_of(model=model, optimizer=optimizer), expected)

"""Tensors that are not in host memory."""

import pytest
import torch

import waypost
from support import assert_same, rezip
from support.devices import needs_cuda


@pytest.mark.parametrize("save", [waypost.save, lambda *args: waypost.save_async(*args).wait()])
def test_device_tensors_are_saved_beside_host_ones(path, device, save):
    state = {
        "large": torch.randn(5_000_001),
        "half": torch.randn(3, 4).to(torch.bfloat16),
        "flags": torch.tensor([True, False]),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
    }
    moved = {name: tensor.to(device) for name, tensor in state.items()}
    save({**moved, "host": state["half"], "view": moved["half"].t()[1:, ::2]}, path)
    expected = {**state, "host": state["half"], "view": state["half"].t()[1:, ::2]}
    assert_same(torch.load(path, map_location="cpu"), expected)
    loaded = waypost.load(path, map_location=device)
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    assert_same({name: tensor.cpu() for name, tensor in loaded.items()}, expected)


class Average:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensors": [self.tensor]}

    def load_state_dict(self, state):
        (self.tensor,) = state["tensors"]


def make_objects(device, steps):
    model = torch.nn.Linear(3, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(steps):
        model(torch.randn(4, 3).to(device)).sum().backward()
        optimizer.step()
    average = Average(torch.randn(2).to(device))
    return {
        "model": model,
        "optimizer": optimizer,
        "average": average,
        "sums": {"a": torch.randn(steps).to(device)},
    }


def tensors_of(objects):
    moments = [state["momentum_buffer"] for state in objects["optimizer"].state.values()]
    return [
        *objects["model"].parameters(),
        *moments,
        objects["average"].tensor,
        objects["sums"]["a"],
    ]


@pytest.mark.parametrize("from_device", [True, False])
def test_resume_puts_tensors_on_the_tracked_objects_device(folder, device, from_device):
    old, new = make_objects(device if from_device else "cpu", 2), make_objects(device, 0)
    with waypost.Run(folder) as run:
        run.track(old)
        run.save(1)
    expected_draw = torch.rand(3)
    with waypost.Run(folder) as run:
        run.track(new)
        run.resume()
    assert torch.equal(torch.rand(3), expected_draw)
    for ours, theirs in zip(tensors_of(new), tensors_of(old), strict=True):
        assert ours.device.type == device and torch.equal(ours.cpu(), theirs.cpu())


def test_a_file_from_a_missing_gpu_loads_to_the_cpu(path, tmp_path):
    torch.save(torch.ones(2), tmp_path / "plain.pt")
    retag = lambda name, data: data.replace(b"\x03\0\0\0cpu", b"\x07\0\0\0cuda:99")  # noqa: E731
    rezip(tmp_path / "plain.pt", path, retag)
    with pytest.warns(UserWarning, match="no device 'cuda:99'"):
        assert waypost.load(path).device.type == "cpu"
    for target in ("cpu", torch.device("cpu"), {"cuda:99": "cpu"}, lambda storage, tag: storage):
        assert_same(waypost.load(path, target), torch.ones(2))
    assert waypost.load(path, "meta").is_meta
    with pytest.raises(ValueError, match="no device on this machine"):
        waypost.load(path, "cuda:99")


@needs_cuda
def test_a_cuda_save_sees_queued_work_and_none_that_follows(run):
    tensor = torch.zeros(20_000_000, device="cuda")
    run.track(tensors={"a": tensor, "tied": tensor.detach()})
    for step in (1, 2, 3):
        torch.cuda._sleep(10**8)
        tensor += 1
        run.save(step)
    expected_draw = torch.rand(3, device="cuda")
    tensor.zero_()
    run.resume()
    assert torch.equal(torch.rand(3, device="cuda"), expected_draw)
    for checkpoint in run.checkpoints:
        saved = checkpoint.load()["tensors"]
        assert saved["a"].is_cuda and saved["a"].unique().tolist() == [checkpoint.step]
        assert saved["a"].data_ptr() == saved["tied"].data_ptr()

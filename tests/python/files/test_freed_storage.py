"""A tensor whose memory is gone is refused by its key, and is never read or written."""

from collections import OrderedDict

import pytest
import torch

import waypost
from support.ranks import on_ranks


class Marked(torch.Tensor):
    pass


def shrunk(size_bytes, view):
    tensor = view(torch.ones(1 << 20))
    tensor.untyped_storage().resize_(size_bytes)
    return tensor


def with_attribute(tensor):
    tensor.is_sharded = True
    return tensor


WITHOUT_MEMORY = {
    "freed": lambda: shrunk(0, lambda flat: flat),
    "freed, with an offset": lambda: shrunk(0, lambda flat: flat[500:]),
    "shrunk": lambda: shrunk(16, lambda flat: flat),
    "one byte short": lambda: shrunk((4 << 20) - 1, lambda flat: flat[-2:]),
    "strided": lambda: shrunk(4096, lambda flat: flat[:: 1 << 18]),
    "conjugated": lambda: shrunk(0, lambda flat: flat.view(torch.complex64)[9:].conj()),
    "parameter": lambda: shrunk(0, lambda flat: with_attribute(torch.nn.Parameter(flat[9:]))),
    "subclass": lambda: shrunk(8, lambda flat: flat.as_subclass(Marked)),
    "quantized": lambda: shrunk(9, lambda flat: torch.quantize_per_tensor(flat, 1, 0, torch.qint8)),
    "all zeros": lambda: torch._efficientzerotensor(5),
    "meta storage": lambda: torch.ones(5, device="meta").untyped_storage(),
}


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("name", WITHOUT_MEMORY)
def test_every_way_to_save_refuses_by_key(name, path, folder):
    state = {"fine": torch.ones(2), "layer": {"weight": WITHOUT_MEMORY[name]()}}
    with waypost.SharedStore() as store, waypost.Run(folder) as run:
        for save in (
            lambda: waypost.save(state, path),
            lambda: waypost.save(state, path.with_suffix(".safetensors")),
            lambda: waypost.save_async(state, path),
            lambda: store.update(state),
            lambda: run.save(1, state=state),
        ):
            with pytest.raises(waypost.UsageError, match="'layer.weight'.* freed its storage"):
                save()
        assert not (path.exists() or store.keys() or run.checkpoints)


def test_a_view_that_still_fits_is_saved(path):
    waypost.save([shrunk(16, lambda flat: flat[1:4]), shrunk(0, lambda flat: flat[5:5])], path)
    assert [each.tolist() for each in waypost.load(path)] == [[1, 1, 1], []]


class RunsWhenPickled:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return OrderedDict, ()


@pytest.mark.parametrize("view", [lambda flat: flat, lambda flat: flat.view(torch.complex64)])
def test_a_tensor_that_gets_other_memory_during_the_save_is_saved_as_it_was_met(path, view):
    tensor = view(torch.ones(1 << 24))
    waypost.save([tensor, RunsWhenPickled(lambda: setattr(tensor, "data", tensor * 2))], path)
    assert torch.equal(waypost.load(path)[0], view(torch.ones(1 << 24)))


@pytest.mark.parametrize("size_bytes", [0, 16, 1 << 27])
def test_a_storage_that_is_resized_during_the_save_is_refused(path, size_bytes):
    tensor = torch.ones(1 << 24)
    resizing = RunsWhenPickled(lambda: tensor.untyped_storage().resize_(size_bytes))
    with pytest.raises(waypost.UsageError, match="resized a tensor's storage"):
        waypost.save([tensor, resizing], path)
    assert not path.exists()


def test_a_tensor_that_has_no_storage_at_all_is_refused_by_key(path):
    with pytest.raises((TypeError, waypost.UsageError), match="cannot save 'row'"):
        torch.vmap(lambda row: waypost.save({"row": row}, path))(torch.ones(2, 2))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_freed_model_is_neither_saved_nor_loaded_until_it_is_gathered(folder, overlap):
    model, scale = torch.nn.Linear(512, 512), torch.ones(1 << 18)
    weight = model.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with waypost.Run(folder, overlap=overlap) as run, waypost.SharedStore() as store:
        run.track(model=model, scale=scale, optimizer=optimizer)
        run.save(1, wait=True)
        store["model"] = model.state_dict()
        for tensor, key in [(model.weight, "weight"), (scale, "scale")]:
            tensor.untyped_storage().resize_(16)
            with pytest.raises(waypost.UsageError, match=f"{key}'.* freed"):
                run.save(2)
            with pytest.raises(waypost.MismatchError, match=f"{key}'.* freed"):
                run.resume()
            if tensor is model.weight:
                with pytest.raises(waypost.MismatchError, match="'weight' was freed"):
                    store.pull("model", model)
            tensor.untyped_storage().resize_(tensor.nbytes)
            assert run.resume().step == 1
    assert torch.equal(model.weight, weight) and bool((scale == 1).all())


def test_ranks_refuse_a_freed_tensor_together(folder):
    distributed = pytest.importorskip("waypost.distributed", exc_type=ImportError)

    def job(rank):
        torch.manual_seed(0)
        model = torch.nn.Linear(512, 512)
        with distributed.Run(folder) as run:
            run.track(model=model)
            model.weight.untyped_storage().resize_(16).fill_(rank)  # What is left means nothing.
            with pytest.raises(waypost.Error, match="weight'.* freed"):
                run.save(1)
            return run.checkpoints

    assert on_ranks(2, job) == [[], []]

"""Notices when Accelerate changes one of the inner workings that the adapter relies on."""

import pytest
from torch.utils.data import DataLoader

pytest.importorskip("accelerate")

from support.accelerated import SetUp, Stream, build, on_processes, shuffled
from waypost._batches import accelerate_adapter as adapter

# A loader with other attributes may do something in its loop that the adapter leaves out.
KNOWN = {"base_dataloader", "use_stateful_dataloader", "gradient_state", "iteration"}
KNOWN |= {"skip_batches", "_drop_last", "_non_blocking", "_is_accelerate_prepared"}
OF_SHARDS = {"device", "rng_types", "synchronized_generator"}
OF_DISPATCHERS = {"split_batches", "state", "slice_fn"}
SINCE_1_1 = {"torch_device_mesh", "submesh_tp", "submesh_dp", "submesh_fsdp"}


def test_the_accelerator_lists_what_it_has_prepared_and_the_wrappers_open():
    def job(_):
        built = build(SetUp(scales=True))
        found = adapter.prepared_objects(built.accelerator)
        assert found == {
            "model": [built.model],
            "optimizer": [built.optimizer],
            "scheduler": [built.scheduler],
            "loader": [built.loader, built.held_out],
            "registered": [built.average, built.scheduler],
            "scaler": [built.accelerator.scaler],
        }
        inside = [adapter.inside_wrapper(each) for each in (built.optimizer, built.scheduler)]
        assert [type(each).__name__ for each in inside] == ["AdamW", "ExponentialLR"]
        adapter.set_step_was_skipped(built.optimizer, True)
        assert built.optimizer.step_was_skipped

    on_processes(1, job)


def test_a_loop_is_marked_as_accelerate_marks_it():
    def job(_):
        built = build(SetUp(shuffled, {"use_stateful_dataloader": True}))
        loader, state = built.loader, built.accelerator.gradient_state
        marks = []
        for _ in loader:
            assert adapter.is_active(loader)
            marks.append((state.end_of_dataloader, state.remainder))
            assert adapter.old_progress(loader.state_dict()) == (len(marks), len(marks) == 5)
        assert loader.iteration == 1 and not adapter.is_active(loader)
        for mark in marks:
            adapter.activate(loader, ends_epoch=mark[0])
            assert (state.end_of_dataloader, state.remainder) == mark
        adapter.deactivate(loader)
        assert not state.in_dataloader

    on_processes(1, job)


def test_loaders_are_built_as_the_adapter_expects():
    def job(rank):
        shard = build(SetUp(loading={"split_batches": True})).loader
        assert vars(shard).keys() - SINCE_1_1 == KNOWN | OF_SHARDS
        assert type(adapter.base_of(shard)) is DataLoader
        assert adapter.sharding_of(shard) == (rank, 2, True)
        assert adapter.agreed_seed(shard, 10 + rank) == 10

        seedable = build(SetUp(loading={"use_seedable_sampler": True}), seed=7).loader
        assert adapter.is_seedable_sampler(seedable.get_sampler())
        assert seedable.get_sampler().initial_seed == 7 + rank

        stream = build(SetUp(lambda: DataLoader(Stream(), 4), {"dispatch_batches": False})).loader
        assert adapter.is_sharded_stream(stream.dataset)

        dispatcher = build(
            SetUp(lambda: DataLoader(range(19), 4), {"dispatch_batches": True})
        ).loader
        assert vars(dispatcher).keys() - SINCE_1_1 == KNOWN | OF_DISPATCHERS
        dealt = list(adapter.dispatch(dispatcher, iter(DataLoader(range(19), 4)), skipped=0))
        assert [batch.tolist() for batch, _ in dealt] == [batch.tolist() for batch in dispatcher]
        assert [remainder for _, remainder in dealt] == [None, None, 3]

    on_processes(2, job)

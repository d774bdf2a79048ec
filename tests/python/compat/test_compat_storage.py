"""`waypost.compat.SharedStorage`, in processes and as a Ray actor."""

import copy
import io
import pickle
import textwrap
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import waypost
from support import assert_same, cli, cli_json, names
from support.compat import copy_sample, exit_code, fork, samples
from support.faults import child
from support.isolated_ray import START, run_with_ray
from waypost.compat import SharedStorage


@pytest.fixture
def storage(folder):
    start = {"weights": {"w": torch.ones(2)}, "optimizer_state": None, "training_step": 0}
    return SharedStorage(start, SimpleNamespace(results_path=str(folder)))


def test_values_are_set_and_got_by_key_or_together(storage):
    storage.set_info("training_step", None)
    storage.set_info({"lr": np.float32(0.5), "terminate": True})
    assert storage.get_info("training_step") is storage.get_info("absent") is None
    assert storage.get_info(["lr", "absent", "optimizer_state"]) == {
        "lr": 0.5,
        "optimizer_state": None,
    }
    assert list(storage.get_checkpoint())[2:] == ["training_step", "lr", "terminate"]


@pytest.mark.parametrize(
    "call",
    [
        lambda storage: storage.get_info(("a",)),
        lambda storage: storage.get_timestamp_info(3),
        lambda storage: storage.set_info("a"),
        lambda storage: storage.set_info(3, 4),
        lambda storage: storage.inc_counter(3),
    ],
)
def test_a_wrong_key_is_a_type_error(storage, call):
    with pytest.raises(TypeError, match="string"):
        call(storage)


def test_no_value_aliases_the_callers_tensors():
    mine = torch.ones(2)
    storage = SharedStorage({"a": mine}, None)
    storage.set_info("b", mine)
    storage.add_timestamp_info("c", mine, 0)
    for tensor in (mine, storage.get_info("a"), storage.get_checkpoint()["b"]):
        tensor.zero_()
    assert_same(storage.get_checkpoint(), {"a": torch.ones(2), "b": torch.ones(2)})
    assert_same(storage.get_timestamp_info("c"), [(0, torch.ones(2))])


def test_workers_lose_no_increment(storage):
    def count(sent):
        joined = pickle.loads(sent)
        for _ in range(500):
            joined.inc_counter("games", 2)

    workers = [fork(lambda: count(pickle.dumps(storage))) for _ in range(3)]
    assert [exit_code(pid) for pid in workers] == [0, 0, 0]
    assert storage.get_info("games") == 3000


@pytest.mark.parametrize(
    ("start", "delta"),
    [
        (0, torch.ones(2)),
        (torch.ones(2), 0.5),
        (np.ones(2, np.float32), np.ones(2)),
        (0, Fraction(1, 3)),
        (2**63 - 2, 1),
        (1, 2**70),
        (True, 1j),
        ([1], (2,)),
        ("a", "b"),
    ],
    ids=repr,
)
def test_a_counter_takes_whatever_adds(storage, start, delta):
    storage.set_info("sum", start)
    expected = copy.deepcopy(start)
    for _ in range(2):
        storage.inc_counter("sum", delta)
        expected += delta
    assert_same(storage.get_info("sum"), expected)


def test_a_loss_adds_without_its_graph_and_what_does_not_add_changes_nothing(storage):
    for _ in range(2):
        storage.inc_counter("loss", torch.ones((), requires_grad=True) * 2)
    assert_same(storage.get_info("loss"), torch.tensor(4.0))
    with pytest.raises(TypeError, match="unsupported operand"):
        storage.inc_counter("optimizer_state")
    assert storage.get_info("optimizer_state") is None


def test_workers_lose_no_sum_of_arrays(storage):
    def count():
        for _ in range(100):
            storage.inc_counter("visits", np.ones(50_000))
            storage.inc_counter("games", Fraction(1))
            storage.inc_counter("games")

    assert [exit_code(pid) for pid in [fork(count) for _ in range(3)]] == [0, 0, 0]
    assert set(storage.get_info("visits")) == {300} and storage.get_info("games") == 600


def test_current_checkpoint_is_the_stored_dict(storage, path):
    live = storage.current_checkpoint
    storage.inc_counter("training_step")
    live["training_step"] += 1
    live.update(lr=0.5)
    storage.add_timestamp_info("weights", 1, 0)
    del live["weights"]
    expected = {"optimizer_state": None, "training_step": 2, "lr": 0.5}
    assert live == expected == storage.get_checkpoint() and "weights" not in live
    assert storage.get_timestamp_info("weights") == [(0, 1)]
    for save in (torch.save, waypost.save):
        save(live, path)
        assert torch.load(path) == expected
    snapshot = copy.deepcopy(live)
    storage.current_checkpoint = {"a": 1}
    assert live == {"a": 1} and snapshot == expected


def test_any_key_of_a_dict_is_a_key():
    start = {1: "a", ("b", 2): "b", None: "c", "__series__": "d", "\x01": "e"}
    storage = SharedStorage(start, None)
    storage.set_info({2.5: "f"}, "ignored")
    storage.add_timestamp_info(1, "g", 3)
    assert (
        storage.get_info([np.int64(1), 2.5, 3])
        == storage.get_info([1, 2.5, 3])
        == {1: "a", 2.5: "f"}
    )
    storage.save_checkpoint(file := io.BytesIO())
    again = SharedStorage(torch.load(io.BytesIO(file.getvalue())), None)
    assert again.get_checkpoint() == {**start, 2.5: "f"}
    assert again.get_timestamp_info([1]) == {1: [(3, "g")]}


def test_an_empty_path_is_the_default_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SharedStorage({}, SimpleNamespace(results_path="")).save_checkpoint("")
    assert names(tmp_path) == ["model.checkpoint"]


def test_series_reach_the_disk_and_come_back_without_a_key(storage, folder):
    storage.save_checkpoint()
    assert_same(torch.load(folder / "model.checkpoint"), storage.get_checkpoint())
    storage.add_timestamp_info("reward", 1.5, 10.9)
    storage.add_timestamp_info("reward", 2, 11)
    series = {"reward": [(10, 1.5), (11, 2)]}
    assert storage.get_timestamp_info(["reward", "training_step"]) == series
    assert storage.get_timestamp_info("training_step") is storage.get_info("reward") is None
    storage.save_checkpoint()
    for load in (torch.load, waypost.load):
        saved = load(folder / "model.checkpoint")
        assert list(saved) == ["weights", "optimizer_state", "training_step"]
        assert SharedStorage(saved, None).get_timestamp_info(["reward"]) == series
    assert cli_json("ls", folder)["layout"] == "muzero"


def test_an_unpicklable_value_or_a_kill_never_costs_the_checkpoint(storage, folder):
    storage.save_checkpoint()
    with pytest.raises(TypeError, match="hook"):
        storage.set_info({"training_step": 5, "hook": lambda: 0})
    assert storage.get_info("training_step") == 0
    storage.set_info("weights", torch.ones(1 << 21))

    def keep_saving():
        while True:
            storage.save_checkpoint()

    for _ in range(3):
        before = set(names(folder))
        with child(keep_saving) as process:
            while process.is_alive() and set(names(folder)) <= before:
                pass  # Until a save is under way.
            assert process.is_alive()
        assert waypost.load(folder / "model.checkpoint")["training_step"] == 0


@samples("muzero")
def test_an_original_folder_reopens_and_goes_on(sample, folder):
    expected = copy_sample(sample, folder)
    saved = waypost.load(folder / expected["latest"])
    storage = SharedStorage(saved, SimpleNamespace(results_path=folder))
    storage.inc_counter("training_step")
    storage.save_checkpoint()
    again = torch.load(folder / "model.checkpoint")
    assert list(again) == list(saved)
    assert_same(again["weights"], saved["weights"])
    (row,) = cli_json("ls", folder)["checkpoints"]
    assert row["step"] == expected["checkpoints"][0]["step"] + 1
    cli("verify", folder)


def test_it_works_as_a_ray_actor_and_logs_a_save_that_fails(folder):
    script = """
        import pathlib, sys, types
        import numpy as np
        from waypost.compat.ray import SharedStorage

        config = types.SimpleNamespace(results_path=sys.argv[1])
        storage = SharedStorage.remote({"weights": np.ones(3), "terminate": False}, config)
        ray.get(storage.set_info.remote("terminate", None))
        ray.get([storage.inc_counter.remote("games") for _ in range(20)])
        ray.get(storage.add_timestamp_info.remote("reward", 0.5, 3.7))
        assert ray.get(storage.get_info.remote("weights")).tolist() == [1, 1, 1]
        assert ray.get(storage.get_info.remote(["games", "absent"])) == {"games": 20}
        assert ray.get(storage.get_timestamp_info.remote(["reward", "x"])) == {"reward": [(3, 0.5)]}
        ray.get([storage.inc_counter.remote("weights", np.ones(3)) for _ in range(2)])
        live = ray.get(storage.__ray_call__.remote(lambda self: self.current_checkpoint))
        assert live["weights"].tolist() == [3, 3, 3]
        ray.get(storage.save_checkpoint.remote(""))

        ray.get(storage.set_info.remote("hook", lambda: 0))
        ray.wait([storage.save_checkpoint.remote()])
        logs = pathlib.Path(ray._private.worker._global_node.get_logs_dir_path())
        print(*(log.read_text() for log in logs.glob("worker-*.err")))
    """
    printed = run_with_ray(START + textwrap.dedent(script), folder)
    assert "the checkpoint was not saved" in printed and "cannot save 'hook'" in printed
    saved = waypost.load(folder / "model.checkpoint")
    assert list(saved) == ["weights", "terminate", "games"] and saved["terminate"] is None
    assert SharedStorage(saved, None).get_timestamp_info("reward") == [(3, 0.5)]

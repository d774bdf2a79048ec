"""`waypost show` and `waypost diff`."""

import math
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from support import cli, cli_json, damage, rezip


def by_key(rows):
    return {row["key"]: row for row in rows}


def stats(path):
    return {row["key"]: row["stats"] for row in cli_json("show", path, "--stats")["tensors"]}


@pytest.fixture
def diff(tmp_path):
    def compare(before, after, *options, status=1):
        torch.save(before, tmp_path / "a.pt")
        torch.save(after, tmp_path / "b.pt")
        return cli_json("diff", tmp_path / "a.pt", tmp_path / "b.pt", *options, status=status)

    return compare


def test_show_lists_tensors_values_and_ties(path):
    weight = torch.zeros(3, 4)
    torch.save({"model": {"w": weight, "head": weight[:]}, "step": 7, "seed": -(2**70)}, path)
    shown = cli_json("show", path)
    assert [(t["key"], t["dtype"], t["shape"], t["tied_to"]) for t in shown["tensors"]] == [
        ("model.w", "float32", [3, 4], None),
        ("model.head", "float32", [3, 4], "model.w"),
    ]
    assert shown["size"] == 48
    assert [value["value"] for value in shown["values"]] == [7, str(-(2**70))]


def test_show_reads_tensors_only_for_stats(path):
    waypost.save({"w": torch.ones(100)}, path)
    damage(path)
    assert "float32 [100]" in cli("show", path).stdout
    assert "tensor 'w' does not match" in cli("show", path, "--stats", status=1).stderr


def test_show_folds_repeats_but_never_a_nan(path):
    state = {f"blocks.{i}.weight": torch.ones(2) for i in range(100)}
    state["blocks.57.weight"][0] = math.nan
    torch.save(state, path)
    assert "and 99 more like it" in cli("show", path).stdout
    assert "blocks.57.weight" in cli("show", path, "--stats").stdout
    assert cli("show", path, "--all").stdout.count("weight") == 100


def test_text_from_a_file_is_escaped(path, tmp_path):
    torch.save({"\x1b[2J": "\x1b]0;title\x07", "w\x1b": torch.ones(1)}, path)
    torch.save({}, tmp_path / "empty.pt")
    for done in (
        cli("show", path),
        cli("diff", path, tmp_path / "empty.pt", status=1),
        cli("convert", path, tmp_path / "out.safetensors"),
    ):
        assert "\\x1b[2J" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.filterwarnings("ignore")
def test_stats_are_those_of_the_values(path):
    base = torch.randn(6, 8, 10)
    scales, zeros = torch.rand(8).double() + 0.1, torch.arange(8)
    state = {
        "permuted": base.permute(2, 0, 1)[1::3, :, 2:],
        "half": base.half(),
        "negated": torch.complex(base, base).conj().imag,
        "integers": torch.arange(-5, 9, dtype=torch.int16),
        "flags": base > 0,
        "per_tensor": torch.quantize_per_tensor(base, 0.1, 3, torch.qint8),
        "per_channel": torch.quantize_per_channel(base, scales, zeros, 1, torch.quint8),
    }
    torch.save({**state, "array": np.asfortranarray(base.numpy())}, path)
    found = stats(path)
    for key, tensor in {**state, "array": base}.items():
        values = (tensor.dequantize() if tensor.is_quantized else tensor).double()
        expected = {"min": values.min(), "max": values.max(), "mean": values.mean()}
        for name, number in expected.items():
            assert found[key][name] == pytest.approx(number.item(), abs=1e-6), key


def test_stats_count_repeats_without_expanding_them(path):
    torch.save({"x": torch.tensor([math.nan, math.inf, 1, 3]).expand(10**15, 4)}, path)
    assert stats(path)["x"] == {"min": 1, "max": 3, "mean": 2, "nan": 10**15, "inf": 10**15}


def test_overlapping_views_past_all_proportion_are_refused(path):
    torch.save({"x": torch.zeros(200_000).as_strided((100_000, 100_000), (1, 1))}, path)
    assert "'x', views expand" in cli("show", path, "--stats", status=2).stderr
    assert "'x', views expand" in cli("diff", path, path, status=2).stderr


def test_cycles_and_shared_references_are_not_unrolled(path, tmp_path):
    nest = [torch.ones(1)]
    for _ in range(100):
        nest = [nest, nest]
    state = {"nest": nest}
    state["self"] = state
    torch.save(state, path)
    assert by_key(cli_json("show", path)["values"])["self"]["same_as"] == "(root)"
    cli("convert", path, tmp_path / "copy.pt")
    assert cli_json("diff", path, tmp_path / "copy.pt")["equal"]
    mean = waypost.average([path, tmp_path / "copy.pt"])
    assert mean["self"] is mean


def test_a_whole_module_has_the_names_of_its_state_dict(path, diff):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    torch.save(model, path)
    assert list(stats(path)) == list(model.state_dict())
    other = torch.load(path, weights_only=False)
    other[0].bias.data += 1
    assert list(by_key(diff(model, other)["changed"])) == ["0.bias"]


def test_diff_names_what_was_added_removed_and_changed(diff):
    w = torch.tensor([3.0, 4.0, math.nan])
    before = {"m": {"w": w, "same": w, "gone": w, "shape": w}, "lr": 0.1, "log": [0] * 99 + [1]}
    after = {
        "m": {"w": w + torch.tensor([0, 0.5, 0]), "same": w.clone(), "shape": w[:2], "new": 1},
        "lr": 0.2,
        "log": [0] * 100,
    }
    found = diff(before, after)
    assert (found["added"], found["removed"], found["same"]) == (["m.new"], ["m.gone"], 1)
    changed = by_key(found["changed"])
    assert list(changed) == ["m.w", "m.shape", "lr", "log"]
    assert [changed["m.w"][name] for name in ("largest", "relative", "elements")] == [0.5, 0.1, 1]
    assert diff(before, after, "--key", "m.same", status=0)["equal"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("before", "after", "largest"),
    [
        (torch.tensor([2**62]), torch.tensor([2**62 + 1]), 1),
        (torch.tensor([1.0, 2.0]), torch.tensor([math.nan, 3.0]), "nan"),
        (torch.tensor([1.0]), torch.tensor([1.0]).half(), 0),
        (torch.tensor([1j]), torch.tensor([1j]).conj(), 2),
        (torch.eye(2).to_sparse(), (3 * torch.eye(2)).to_sparse(), 2),
        (torch.ones(1).expand(10**15), torch.zeros(1).expand(10**15), 1),
    ],
    ids=["int64", "nan", "dtype", "conjugate", "sparse", "repeated"],
)
def test_diff_measures_the_largest_change(diff, before, after, largest):
    assert [row["largest"] for row in diff([before], [after])["changed"]] == [largest]


def test_diff_looks_through_strides_and_compression(diff, tmp_path):
    turned = torch.randn(1500, 1100).t()
    state = {"turned": turned, "late": turned[700:], "early": turned[:5]}
    diff({key: value.contiguous().clone() for key, value in state.items()}, state, status=0)
    rezip(tmp_path / "b.pt", tmp_path / "zipped.pt", compression=zipfile.ZIP_DEFLATED)
    assert cli_json("diff", tmp_path / "a.pt", tmp_path / "zipped.pt")["same"] == 3

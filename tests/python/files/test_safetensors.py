"""safetensors files, against the stock library and transformers in both directions."""

import io
import json
import struct

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import waypost
from support import assert_same, flip, needs_torch

DTYPES = """
    bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def in_order(state):
    return dict(sorted(state.items()))


@st.composite
def tensors(draw):
    dtype = getattr(torch, draw(st.sampled_from(DTYPES.split())))
    shape = draw(st.lists(st.integers(0, 3), min_size=dtype == torch.float4_e2m1fn_x2, max_size=3))
    data = torch.randint(0, 2 if dtype == torch.bool else 256, (27 * 8,), dtype=torch.uint8)
    return data.view(dtype)[: int(np.prod(shape))].view(shape)


@needs_torch("2.8")
@given(st.dictionaries(st.text(), tensors(), max_size=5))
def test_any_flat_state_passes_in_both_directions(path, state):
    waypost.save(state, path)
    assert_same(waypost.load(path), state)
    assert_same(in_order(safetensors.torch.load_file(path)), in_order(state))
    assert waypost.verify(path) == waypost.Report(True, [])

    safetensors.torch.save_file(state, path)
    assert_same(in_order(waypost.load(path, mmap=True)), in_order(state))
    assert waypost.verify(path) == waypost.Report(False, [])


@pytest.mark.parametrize("save", [waypost.save, lambda *args: waypost.save_async(*args).wait()])
def test_views_ties_and_arrays(path, save):
    weight = torch.randn(3000, 2000)
    state = {"head": weight, "words": weight.detach(), "t": weight.t()[::2], "array": np.arange(3)}
    save(state, path)
    loaded = waypost.load(path)
    assert_same(loaded, state)
    assert loaded["head"].data_ptr() == loaded["words"].data_ptr()
    stock = safetensors.torch.load_file(path)
    assert all(torch.equal(stock[name], torch.as_tensor(state[name])) for name in state)


def test_every_flipped_byte_and_every_truncation_is_refused(path):
    state = {"weight": torch.arange(4.0), "bias": torch.ones(4, dtype=torch.int32)}
    waypost.save(state, path)
    data = path.read_bytes()
    for offset in range(len(data)):
        for mask in (0x01, 0x10, 0x80):
            changed = data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]
            try:
                loaded = waypost.load(io.BytesIO(changed))
            except waypost.DamagedError:
                continue
            # Only the name of the metadata's empty list of traits can change without effect.
            assert b"traits" in data[max(offset - 14, 0) : offset + 15]
            assert_same(loaded, state)
        with pytest.raises(waypost.DamagedError):
            waypost.load(io.BytesIO(data[:offset]))
    flip(path, len(data) - 1)
    assert waypost.verify(path).problems == ["tensor 'bias' does not match its checksum"]


def test_checksums_survive_being_rewritten_by_the_stock_library(path, tmp_path):
    waypost.save({"z": torch.ones(2), "a": torch.zeros(2)}, path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(safetensors.torch.load_file(path), tmp_path / "again", metadata)
    assert waypost.verify(tmp_path / "again") == waypost.Report(True, [])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"model": {"w": torch.ones(1)}}, "'model' holds a dict"),
        ({"step": 3}, "'step' holds an int"),
        ({3: torch.ones(1)}, "not a string"),
        ({"z": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        (torch.ones(1), "not a tensor"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(path, state, message):
    with pytest.raises(ValueError, match=message):
        waypost.save(state, path)
    assert not path.exists()


@pytest.mark.parametrize(
    "ranges", [[[0, 4], [0, 4]], [[0, 4], [8, 12]], [[0, 4], [4, 12]], [[4, 0], [4, 8]], [[0, 4]]]
)
def test_overlaps_gaps_and_wrong_sizes_are_damage(ranges):
    entries = {
        str(i): {"dtype": "F32", "shape": [1], "data_offsets": r} for i, r in enumerate(ranges)
    }
    header = json.dumps(entries).encode()
    with pytest.raises(waypost.DamagedError, match="tensor"):
        waypost.load(io.BytesIO(struct.pack("<Q", len(header)) + header + bytes(12)))


def write_index(folder, weight_map):
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def test_shards_load_through_their_index(tmp_path):
    state = {"a": torch.ones(2), "b": torch.zeros(3), "c": torch.arange(2)}
    waypost.save({"a": state["a"], "c": state["c"]}, tmp_path / "1.safetensors")
    torch.save({"b": state["b"]}, tmp_path / "2.bin")
    index = write_index(tmp_path, {"a": "1.safetensors", "b": "2.bin", "c": "1.safetensors"})
    assert_same(waypost.load(index), state)
    assert_same(waypost.load(index, keys=["c"], mmap=True), {"c": state["c"]})
    flip(tmp_path / "1.safetensors", (tmp_path / "1.safetensors").stat().st_size - 1)
    assert waypost.verify(index).problems == ["tensor 'a' does not match its checksum"]
    (tmp_path / "2.bin").unlink()
    with pytest.raises(waypost.DamagedError, match="'2.bin' is missing"):
        waypost.load(index)


def test_shard_names_cannot_leave_their_folder(tmp_path, path):
    waypost.save({"a": torch.ones(1)}, path)
    inner = tmp_path / "inner"
    (inner / "sub").mkdir(parents=True)
    for name in (f"../{path.name}", str(path), f"sub/../../{path.name}", "", "."):
        with pytest.raises(waypost.DamagedError, match="no file inside its folder"):
            waypost.load(write_index(inner, {"a": name}))
    with pytest.raises(waypost.DamagedError, match="index of shards"):
        waypost.load(write_index(inner, {"a": "model.safetensors.index.json"}))


def test_a_pretrained_model_with_tied_weights_in_both_directions(tmp_path):
    import transformers

    auto = transformers.AutoModelForCausalLM
    try:
        model = auto.from_pretrained("distilbert/distilgpt2").eval()
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    tokens = torch.tensor([[464, 2068, 7586, 21831]])
    state = model.state_dict()

    model.config.save_pretrained(tmp_path / "ours")
    waypost.save(state, tmp_path / "ours" / "model.safetensors")
    # From a saved config, Transformers 4.46 would choose another way to compute attention.
    attention = model.config._attn_implementation
    again = auto.from_pretrained(tmp_path / "ours", attn_implementation=attention).eval()
    assert again.lm_head.weight is again.transformer.wte.weight
    assert torch.equal(again(tokens).logits, model(tokens).logits)

    model.save_pretrained(tmp_path / "theirs", max_shard_size="160MB")
    loaded = waypost.load(tmp_path / "theirs" / "model.safetensors.index.json")
    assert state.keys() - loaded.keys() == {"lm_head.weight"}
    assert all(torch.equal(tensor, state[name]) for name, tensor in loaded.items())

"""Writes small files of each format for the fuzzers to start from."""

import argparse
import collections
import pickle
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

import waypost
import waypost.distributed


def states():
    torch.manual_seed(0)
    base = torch.randn(2, 3)
    loop = [argparse.Namespace(rate=0.1)]
    loop[0].owner = loop
    return {
        "module": torch.nn.BatchNorm1d(2),
        "views": [base, base.t(), base[1], base[0].expand(2, 3), torch.nn.Parameter(base)],
        "exotic": [base.to_sparse(), base.to(torch.complex64).conj(), base.to(torch.float8_e5m2)],
        "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
        "numpy": [np.ones((2, 2)).T, np.float32(1), np.array([None]), np.zeros(1, "i4,2f8")],
        "plain": {(1, "a"): [2**70, -1.5, b"\xff", {1}, collections.deque([None]), loop]},
    }


def stock_folder(path):
    """With one tensor in two chunks, as two ranks would leave it."""
    halves = {"w": torch.ones(2, 3), "rest": torch.zeros(2, 3)}
    dcp.save({**halves, "groups": [{"lr": 0.1}]}, checkpoint_id=path, no_dist=True)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    whole, (chunk,) = metadata.state_dict_metadata["w"], metadata.state_dict_metadata["rest"].chunks
    place = metadata.storage_data.pop(MetadataIndex("rest", chunk.offsets))
    whole.size, chunk.offsets = torch.Size([4, 3]), torch.Size([2, 0])
    whole.chunks.append(chunk)
    metadata.storage_data[MetadataIndex("w", chunk.offsets)] = place
    del metadata.state_dict_metadata["rest"]
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    return path


def our_folder(path):
    """Without the generators' states, which would not fit in the fuzzers' 8 kB."""
    with (
        mock.patch("waypost._tracking.tracker.global_states", dict),
        waypost.distributed.Run(path) as run,
    ):
        return run.save(1, state={"w": torch.ones(2)}).wait().path


def packed(folder):
    """As packed_folder.hpp reads it."""
    files = [folder / ".metadata", *folder.glob("*.distcp")]
    return b"".join(b"\nFILE %s\n%s" % (each.name.encode(), each.read_bytes()) for each in files)


def main(root):
    warnings.simplefilter("ignore")
    folders = {name: root / name for name in ("pickle", "zip", "legacy", "safetensors")}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    for name, state in states().items():
        waypost.save(state, folders["zip"] / f"{name}-ours")
        for protocol in (1, 2, 5):
            path, legacy = (folders[kind] / f"{name}-{protocol}" for kind in ("zip", "legacy"))
            torch.save(state, path, pickle_protocol=protocol)
            torch.save(
                state, legacy, pickle_protocol=protocol, _use_new_zipfile_serialization=False
            )
            with zipfile.ZipFile(path) as archive:
                records = {record: archive.read(record) for record in archive.namelist()}
            (folders["pickle"] / path.name).write_bytes(records[f"{path.name}/data.pkl"])
        with zipfile.ZipFile(
            folders["zip"] / f"{name}-deflated", "w", zipfile.ZIP_DEFLATED
        ) as archive:
            for record, data in records.items():
                archive.writestr(record, data)

    flat = {"a": torch.randn(2, 2), "b": torch.tensor(True), "empty": torch.zeros(0, 3)}
    safetensors.torch.save_file(flat, folders["safetensors"] / "stock", {"format": "pt"})
    ours = {**flat, "tied": flat["a"], "array": np.arange(3)}
    waypost.save(ours, folders["safetensors"] / "ours.safetensors")

    for make in (stock_folder, our_folder):
        with tempfile.TemporaryDirectory() as scratch:
            folder = make(Path(scratch))
            (folders["zip"] / make.__name__).write_bytes(packed(folder))
            (folders["pickle"] / make.__name__).write_bytes((folder / ".metadata").read_bytes())


if __name__ == "__main__":
    main(Path(sys.argv[1]))

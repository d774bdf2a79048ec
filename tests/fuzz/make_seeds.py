"""Writes small files of each format for the fuzzers to start from."""

import argparse
import collections
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import waypost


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


if __name__ == "__main__":
    main(Path(sys.argv[1]))

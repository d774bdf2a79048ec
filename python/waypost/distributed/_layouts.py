"""Finds the block of each saved tensor that this rank needs, and makes a DTensor of it.

A template is the live DTensor whose mesh and placements a saved tensor is to get.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from waypost._trees import KeyPath, dotted


def block_of(template: Any) -> tuple[list[int], list[int]]:
    """The offsets and sizes of this rank's block."""
    if template.device_mesh.get_coordinate() is None:
        return [0] * template.ndim, [0] * template.ndim
    (chunk,) = template.__create_chunk_list__()
    return list(chunk.offsets), list(chunk.sizes)


def _as_shard(block: torch.Tensor, template: DTensor) -> DTensor:
    """The block stays where it is. `from_local` would move it to the mesh's device, which makes a
    spare copy of the state there, and takes offloaded shards off the host."""
    form = TensorMeta(template.shape, template.stride(), block.dtype)
    spec = DTensorSpec(template.device_mesh, template.placements, form)
    return DTensor(block, spec, requires_grad=False)


class Layouts:
    """The live DTensors say how saved tensors are to be split, however they were at the save."""

    def __init__(self, live: Mapping[str, DTensor], parameters: Mapping[str, DTensor]) -> None:
        """`parameters` gives templates for optimizer state, which a new optimizer lacks as yet."""
        self._live, self._parameters = live, parameters
        self._narrowed: dict[str, DTensor] = {}
        self.were_dtensors: Container[str] = ()

    def _template(self, key: str, shape: Sequence[int]) -> DTensor | None:
        template = self._live.get(key)
        if template is None and not key.endswith(".step"):
            template = self._parameters.get(key.rpartition(".")[0])
        return template if template is not None and list(template.shape) == list(shape) else None

    def blocks(self, shapes: Mapping[str, list[int]]) -> dict[str, list[list[int]]]:
        """The shape, offsets and sizes of each block that the core is to cut out as it reads."""
        for key, shape in shapes.items():
            if (template := self._template(key, shape)) is not None:
                self._narrowed[key] = template
        return {key: [shapes[key], *block_of(each)] for key, each in self._narrowed.items()}

    def fit(self, path: KeyPath, saved: Any) -> Any:
        if not isinstance(saved, torch.Tensor) or isinstance(saved, DTensor):
            return saved
        key = dotted(path)
        template = self._narrowed.get(key)
        if template is None and (template := self._template(key, saved.shape)) is not None:
            cuts = [
                slice(start, start + size) for start, size in zip(*block_of(template), strict=True)
            ]
            block = saved.detach()[tuple(cuts)]
            saved = block if block.shape == saved.shape else block.clone()
        if template is not None:
            return _as_shard(saved.detach(), template)
        parameter = self._parameters.get(key.rpartition(".")[0])
        if parameter is not None and key in self.were_dtensors:  # For example, factored moments.
            mesh = parameter.device_mesh
            return DTensor.from_local(saved, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return saved

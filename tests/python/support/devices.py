"""The `device` fixture: CUDA, and torch's lazy device, which stands in for XLA and MPS."""

import functools

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@functools.cache
def start_lazy_backend():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    if request.param == "lazy":
        start_lazy_backend()
    return request.param

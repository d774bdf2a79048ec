"""Tensors that are not in host memory."""

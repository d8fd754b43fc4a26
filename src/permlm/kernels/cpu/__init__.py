"""Kernels for processors: tiles of PyTorch's operations, and optional C."""

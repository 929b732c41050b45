"""Kernels for NVIDIA GPUs. `docs/cuda.md` explains the design."""

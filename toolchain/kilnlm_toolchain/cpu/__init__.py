"""Kernels for x86-64 and Arm, written in MLIR. `docs/kernels.md` is the guide."""

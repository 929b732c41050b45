"""Kernels for x86-64 and Arm, written in MLIR. `docs/cpu.md` is the guide."""

"""GGML's blocks, and the archives that hold packed weights."""

"""The MLIR that every backend's module shares, and the compiler."""

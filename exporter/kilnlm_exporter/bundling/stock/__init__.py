"""`--kernels stock`: the plain torch ops, compiled by IREE's own code generator."""

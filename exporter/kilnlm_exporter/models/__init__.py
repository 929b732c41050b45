"""The families of models, over a few fused ops."""

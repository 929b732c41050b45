"""Timing a bundle: beside the limits of the machine, and beside llama.cpp."""

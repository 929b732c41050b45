"""Modules on an NVIDIA GPU."""

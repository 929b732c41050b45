"""Targets, kernels, schedules, compiling, tuning and Android packaging."""

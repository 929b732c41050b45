"""Kernels for any GPU with a Vulkan driver, in GLSL."""

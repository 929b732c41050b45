"""Modules on this machine's processor."""

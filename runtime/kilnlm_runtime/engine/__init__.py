"""Runs jobs on a module: calls, pages, the prefix cache and the scheduler."""

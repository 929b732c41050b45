"""The commands that run a bundle. Each is a function in the module of the same name.

Those modules are all imported at every start, so they keep heavy imports inside their functions.
"""

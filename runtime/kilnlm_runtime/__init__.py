"""Run a bundle. Nothing here imports torch or the IREE compiler."""

"""Towers: the encoders that turn an image into rows for a decoder."""

"""One file for each op of a step, and for the pieces that they share."""

"""Search for a faster schedule. Building the candidates needs no device, and timing them no compiler."""

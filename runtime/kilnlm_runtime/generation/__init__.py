"""One generation: its options, its job and its result."""

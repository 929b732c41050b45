"""Writing bundles, and reading back what they were compiled from."""

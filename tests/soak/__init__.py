"""The campaigns of `scripts/soak`."""

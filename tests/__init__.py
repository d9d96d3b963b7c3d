"""A package in full, so that a dependency that ships its own `tests` cannot take its name."""

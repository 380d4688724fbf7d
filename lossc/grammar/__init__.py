"""Spec text to syntax tree. Knows nothing of types or shapes."""

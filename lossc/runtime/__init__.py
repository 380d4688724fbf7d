"""Binds arguments, allocates and launches. Imports no part of the compiler."""

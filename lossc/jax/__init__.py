"""lossc inside JAX. Calling a loss on JAX arrays needs nothing from here."""

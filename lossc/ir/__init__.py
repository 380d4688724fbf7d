"""The tensor IR: nodes, primitives, printer, verifier and interpreter. No loops, no targets."""

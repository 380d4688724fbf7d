"""From a program to loops: what is fused, kept, recomputed, vectorised and split."""

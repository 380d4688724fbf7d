"""From the syntax tree to a differentiated, simplified program. No loops, no targets."""

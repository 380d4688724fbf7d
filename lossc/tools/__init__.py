"""What the commands do: test, explain, benchmark, plot and package specs."""

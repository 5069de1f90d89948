"""Both backends on a real GPU, held against the floors of `bench.floors`."""

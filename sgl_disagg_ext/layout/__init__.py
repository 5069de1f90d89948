"""What each rank holds, and which bytes go from which rank to which. NumPy only, no I/O."""

"""Load tests: scenarios, their results, and reports on them."""

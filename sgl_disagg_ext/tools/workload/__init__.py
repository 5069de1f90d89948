"""What `verify` and `loadtest` share: input files, the HTTP client and request accounting."""

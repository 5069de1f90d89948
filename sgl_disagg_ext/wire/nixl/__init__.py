"""The wire that writes through NIXL, on its UCX back end."""

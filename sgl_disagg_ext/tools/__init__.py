"""What the commands do. The backend never imports any of it."""

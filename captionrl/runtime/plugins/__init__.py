"""A user's own parts: importing them, and noticing when they or our own code have changed."""

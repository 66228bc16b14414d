"""Finding, naming, listing and removing what was run."""

"""Where a data set's images come from, and which split each one is in."""

"""Image files and arrays: finding, loading and drawing on them."""

"""From annotations and images to batches."""

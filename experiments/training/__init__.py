"""Building, training and reusing stages."""

"""What runs beside training: keeping models, logging curves and reporting progress."""

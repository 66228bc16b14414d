"""`captionrl report`: a study or some stages, as one HTML page and as tables."""

"""`captionrl ablate`: trains the rows of a study over several seeds."""

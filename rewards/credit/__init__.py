"""Word-level credit: from a caption's advantage to the advantages of its tokens."""

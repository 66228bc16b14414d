"""Extracting image features once, and storing them."""

"""Tokeniser and vocabulary."""

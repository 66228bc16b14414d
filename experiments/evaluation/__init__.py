"""Scoring trained models and results files."""

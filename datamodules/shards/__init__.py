"""Parquet files and WebDataset tar files, which hold their images inside."""

"""Recipes, the stage runner and the command line."""

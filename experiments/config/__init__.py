"""Recipes and keys, and the plan of stages that they come to."""

"""Writing a trained model as a folder that others can load."""

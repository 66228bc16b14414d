"""The training loops, their losses and their callbacks."""

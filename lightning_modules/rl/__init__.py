"""Reinforcement learning: the module, and the baselines, credit parts and objectives that it is given."""

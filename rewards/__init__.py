"""Rewards for sampled captions."""

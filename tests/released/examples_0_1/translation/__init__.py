"""Learns to translate by Q-learning. Stop it at any time, and run it again."""

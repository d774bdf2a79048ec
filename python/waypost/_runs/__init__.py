"""Runs: their writer, their views and their keep rules."""

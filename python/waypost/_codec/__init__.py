"""Turns Python values into what the core saves, and what the core loads into Python values."""

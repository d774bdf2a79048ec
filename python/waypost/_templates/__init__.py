"""Stores a tree as plain containers, and rebuilds it from a live tree of the same form."""

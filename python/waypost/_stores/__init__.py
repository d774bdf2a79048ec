"""Shared stores: the calls that all of them have, and the store of one machine."""

"""Checks that are too slow for the gate."""

"""Whole, unedited models with random weights, made-up inputs for them, and their benchmark."""

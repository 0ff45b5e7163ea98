"""Turns paths into an inventory. It loads and runs nothing that it reads."""

"""Which facts about device code are errors, which are warnings and which are notes.

A finding names the required GPUs that it concerns. --strict and waivers go by that list.
"""

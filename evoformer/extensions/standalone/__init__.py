"""Files that are copied elsewhere, to run under a Python that has no evoformer.

Each imports only the standard library, and keeps to Python 3.9.
"""

"""The ops and their kernels, one folder each, and free of any framework.

registry lists them, and CONTRIBUTING.md shows how to add one.
"""

"""The ops, one folder each. registry lists them, and CONTRIBUTING.md shows how to add one."""

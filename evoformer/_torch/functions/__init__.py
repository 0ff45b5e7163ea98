"""The public functions, each of which maps its callers' conventions onto an op."""

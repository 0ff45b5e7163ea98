"""What `evoformer survey` does: one verdict for a cluster's nodes and software. Private."""

"""What `evoformer doctor` does on a node. It can report on a node whose framework is broken."""

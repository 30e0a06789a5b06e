"""The Ray Train loop, its data order and its checkpoints."""

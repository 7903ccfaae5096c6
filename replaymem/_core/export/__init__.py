"""What attributes, checkpoints, pickles and shards see of an engine."""

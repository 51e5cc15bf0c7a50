"""What one op does on one tile: its `steps`, a softmax's `streaming`, `skipping`, and a mesh's `shards`."""

"""Plans as files: their schema, reading and writing them, and `cache_dir`."""

"""Finding a model's or an adapter's files: in a folder, in shards, through a manifest or on the hub."""

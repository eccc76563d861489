"""Takes a call on a shared map to the shards that have it. The client does this, and so does a shard that forwards."""

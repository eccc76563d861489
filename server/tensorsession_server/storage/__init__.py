"""The state directory: snapshots, and the journal of durable maps. docs/durability.md describes the format."""

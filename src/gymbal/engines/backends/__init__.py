"""The places where a shard can run: each starts workers and carries their messages."""

"""Engines: one batch over shards that run inline, in processes or on Ray."""

"""Plumbing that is not particular to batches: files, resources and copies."""

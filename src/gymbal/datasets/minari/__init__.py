"""Minari's dataset format."""

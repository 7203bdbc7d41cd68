"""Datasets on disk: reading them, their statistics, and recording them."""

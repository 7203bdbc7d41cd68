"""Whole programs. This file makes the tests import this folder, and not a dependency's `examples`."""

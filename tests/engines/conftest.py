"""Fixtures of the engines' tests."""

from tests.engines.scripted import schedule  # noqa: F401

"""Pipelines to and from files, and from other libraries' normalisers."""

"""Flatland's railway, and its tree observation."""

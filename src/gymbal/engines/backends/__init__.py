"""The places where an engine's workers run."""

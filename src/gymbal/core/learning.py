"""Whether anything may learn just now."""

from contextvars import ContextVar

is_evaluating = ContextVar("is_evaluating", default=False)
"""True within `evaluate`, however deep a pipeline lies, and in the workers that it drives."""

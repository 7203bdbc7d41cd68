"""The errors that a saved state causes if it is not as gymbal wrote it."""

from __future__ import annotations

import re
import struct
import zlib

from gymbal.core.errors import FormatError, SnapshotError

DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
    *(FormatError, re.error, struct.error, zlib.error),
)
"""What Python and the constructors of other libraries raise for a missing or wrong part."""


def damaged(name: str, error: Exception) -> SnapshotError:
    """The refusal for one of those errors, while nothing has been changed yet."""
    return SnapshotError(
        f"cannot restore {name or 'it'}: its saved state is damaged ({type(error).__name__}: {error})"
    )

"""Env to a learner's own interface.

`NAME.py` has the function `to_NAME`. What subclasses the learner's types is in a file beside it, which that
function imports.
"""

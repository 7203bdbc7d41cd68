"""Adapters from an Env to a learner's own interface.

Each learner has a folder, whose `__init__.py` has the function `to_NAME`. The classes that import the learner
are in the files beside it, which that function loads.
"""

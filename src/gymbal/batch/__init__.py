"""The kit that sources and engines build on: a base class that validates calls, and its parts."""

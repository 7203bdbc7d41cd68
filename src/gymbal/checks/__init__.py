"""The checks that a simulator keeps its promises.

`examine` runs the checks in order. `sources` builds copies, `copies` and `vector` drive them raw, and `play`
records what they do. Each other file is a family of checks.
"""

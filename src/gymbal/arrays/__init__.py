"""Arrays of any library: trees of them, masks, and the primitives that transforms are written over.

A primitive has two bodies: `portable`, for any library and device, and `compiled`, for NumPy batches.
"""

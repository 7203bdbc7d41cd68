"""The array primitives that transforms are written over.

Each has two bodies: `portable`, for any array library on any device, and `compiled`, for NumPy batches.
"""

"""Computes one task. Each stage from decoding to quantising has one module."""

"""A small language for writing TVM's low-level IR (TIR) as straight Python, with explicit vectors.

Kernels written in it skip TVM's simplifier, which treats floats as real numbers (`x != x` becomes false).
"""

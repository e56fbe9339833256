"""Numba kernels on NumPy arrays.

In array shapes, n is the number of rows and d the number of dimensions. `bounds` is a `DistanceBounds`. A *raised*
distance is one raised to the metric's power. A *resumable* kernel takes a start and a stop index, returns after about
`MAX_STEPS_PER_CALL` steps so that Python can check for cancellation, and returns the index at which to resume.
"""

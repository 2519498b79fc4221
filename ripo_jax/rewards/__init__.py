"""Grades answers: maths, programs in a sandbox, search, and users' own functions. It needs no JAX."""

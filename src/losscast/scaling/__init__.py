"""Scaling laws: phases, exponents and the compute-optimal frontier."""

"""Moment closures whose coefficients depend on sums over the modes: Adam and sign methods."""

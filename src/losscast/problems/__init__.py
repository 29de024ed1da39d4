"""Spectra, problems, and what is derived from their data."""

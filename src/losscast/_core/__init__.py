"""Validation, masking of failed values, statuses, results and the solver interface."""

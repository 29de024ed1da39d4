"""Sensitivities, and searches over hyperparameters and schedules."""

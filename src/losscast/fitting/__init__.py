"""Fitting the Volterra equation to real training logs, to forecast schedules never run."""

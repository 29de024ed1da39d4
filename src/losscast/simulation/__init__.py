"""Monte Carlo simulation of training, on the problems that `predict` accepts."""

"""Every figure. Matplotlib is optional, and imported only when something is drawn."""

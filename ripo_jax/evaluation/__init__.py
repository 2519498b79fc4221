"""Accuracy on held-out problems: sampling, statistics and the papers' table."""

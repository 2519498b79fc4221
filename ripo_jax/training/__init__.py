"""The training loop, the update and what a run stores."""

"""The `Trainer`, what a run stores, and the jobs that start from a run: evaluating, sampling, export and sweeps."""

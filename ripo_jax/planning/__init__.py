"""Whether a run will fit its machines and how fast it can be, from the model's config alone."""

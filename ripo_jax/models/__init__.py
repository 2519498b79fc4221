"""The policy: one transformer, its attention, its head and its weights."""

"""Processes that run rewards and tools, and can be killed."""

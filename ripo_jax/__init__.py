"""Reinforcement learning for language models with verifiable rewards, in JAX."""

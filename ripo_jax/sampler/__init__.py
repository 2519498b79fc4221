"""Tokens in, tokens out: a scheduler on the host, and jitted prefill and decode on a paged cache."""

"""Attention on one device. A back end has `packed`, `paged` or both, which compute what those of `xla` do."""

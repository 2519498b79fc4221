"""The hosts and devices of a run, and how arrays are spread over them."""

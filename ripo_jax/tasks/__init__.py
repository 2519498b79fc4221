"""From a source's rows to problems, and from problems to tokens."""

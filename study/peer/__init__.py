"""Ties the whole trainer to TRL's, on the quickstart. Run it from the checkout, as `python -m study.peer`."""

"""Compares every objective on the setting of `configs/study.py`. Run it from the checkout, as `python -m study`."""

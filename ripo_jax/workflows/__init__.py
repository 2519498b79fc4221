"""Whole jobs beside training itself, each behind one command or public function."""

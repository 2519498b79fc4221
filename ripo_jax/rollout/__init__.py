"""From problems to graded groups: turns, grading and carrying."""

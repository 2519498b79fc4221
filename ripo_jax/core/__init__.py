"""What every other folder may use: errors, and the records that they pass along."""

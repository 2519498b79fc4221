"""Problems and their rewards. Nothing here imports JAX, so grading workers start quickly."""

"""What an episode meets outside the model: tools, and its reward."""

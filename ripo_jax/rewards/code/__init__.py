"""Programs as answers: their tests, the sandbox, and the reward."""

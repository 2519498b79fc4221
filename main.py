"""Runs the `ripo` command from a checkout."""

from ripo_jax.cli import main

if __name__ == "__main__":
    main()

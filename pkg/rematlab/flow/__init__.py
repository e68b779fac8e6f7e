"""The logic behind the Snakefile, which only declares rules. Quick, and free of JAX."""

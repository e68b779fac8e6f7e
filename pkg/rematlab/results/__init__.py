"""The Parquet formats, and statistics on them. Nothing here imports JAX."""

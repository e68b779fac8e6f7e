"""Values only: configs, cells, models and plans. Nothing here imports JAX."""

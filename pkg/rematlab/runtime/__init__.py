"""Processes, locks, devices and the environment. Nothing here imports JAX or changes a result."""

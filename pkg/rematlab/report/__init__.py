"""Figures and the HTML report, made from the summary alone. Nothing here imports JAX."""

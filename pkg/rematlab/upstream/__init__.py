"""Every use of a private or version-dependent API of JAX, XLA, Flax, Orbax or Snakemake.

Each file is one subject, and names the versions that it was checked on.
"""

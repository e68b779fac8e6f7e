"""Every use of a private or version-dependent API of JAX, XLA, Orbax or Snakemake."""

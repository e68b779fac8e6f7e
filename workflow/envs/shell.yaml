# The shell tools that the rules call, for `--sdm conda`. Python and JAX always come from the
# environment that runs Snakemake, because their versions are part of every result's name.
channels: [conda-forge]
dependencies: [coreutils]

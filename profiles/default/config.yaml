# Snakemake applies this profile by itself.
scheduler: greedy
quiet: [rules, host, reason]

# File names already change with settings, code and library versions.
rerun-triggers: [mtime]

# Snakemake's own lock and marks outlive a kill. rematlab holds a lock that ends with the process,
# and a file of its either exists whole or not at all.
nolock: true
ignore-incomplete: true

# snakemake --profile profiles/slurm. Needs the extra `slurm`; see docs/guides/cluster.md.
executor: slurm
default-resources:
  slurm_account: ""    # fill in, or leave empty for your default
  slurm_partition: ""  # likewise
jobs: 100
cores: 1024            # only caps what one job may ask for
retries: 2             # each asks for twice the memory and time
keep-going: true
latency-wait: 60
group-components: [small=8]
# sacct would wait for ever on a cluster without an accounting database.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10

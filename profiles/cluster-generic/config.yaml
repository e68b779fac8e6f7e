# snakemake --profile profiles/cluster-generic. Needs the extra `cluster`.
# The three commands are Slurm's. For another scheduler, write them in its words.
executor: cluster-generic
default-resources:
  account: ""    # fill in, or leave empty for your default
  partition: ""  # likewise
cluster-generic-submit-cmd: >-
  account={resources.account:q} partition={resources.partition:q} gres={resources.gres:q};
  sbatch --parsable --output=.snakemake/log/job-%j.log
  ${{account:+--account="$account"}} ${{partition:+--partition="$partition"}} ${{gres:+--gres="$gres"}}
  --nodes={resources.hosts} --ntasks={resources.hosts} --cpus-per-task={threads}
  --mem={resources.mem_mb} --time={resources.runtime} {resources.slurm_extra}
cluster-generic-status-cmd: >-
  sh -c 'case $(squeue --noheader --states=all --format=%T --jobs="${0%%;*}" 2>&1) in
  COMPLETED) echo success;;
  *Invalid*|FAILED|CANCELLED|TIMEOUT|OUT_OF_MEMORY|NODE_FAIL|PREEMPTED|BOOT_FAIL|DEADLINE) echo failed;;
  *) echo running;; esac'
cluster-generic-cancel-cmd: scancel
jobs: 100
cores: 1024      # only caps what one job may ask for
retries: 2       # each asks for twice the memory and time
keep-going: true
latency-wait: 60
group-components: [small=8]

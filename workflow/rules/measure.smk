# A cell's files are named by what they depend on, so their dates do not matter: hence ancient().
# Priorities put all compiling first, then the checks, then round 1 of every cell, then round 2.


rule plan:
    output:
        grid.in_cell("plan.parquet"),
    log:
        grid.in_cell("plan.log"),
    priority: 1003
    conda:
        "../envs/shell.yaml"
    threads: grid.threads("plan", CORES)
    resources:
        **grid.resources("plan"),
    params:
        python=PYTHON,
        cache=lambda wildcards: grid.cache,
        timeout_s=grid.options.timeout_s,
        place="cluster" if grid.tries else "here",
    shell:
        "{params.python:q} -Pm rematlab.measure.supervisor {output:q} {params.cache:q} "
        "{params.timeout_s} {params.place} {resources.last_try} {input:q}"


use rule plan as compile with:
    input:
        ancient(grid.planned),
    output:
        grid.in_cell("compile.parquet"),
    log:
        grid.in_cell("compile.log"),
    priority: 1002
    group:
        grid.group
    threads: grid.threads("compile", CORES)
    resources:
        **grid.resources("compile"),


use rule plan as check with:
    input:
        ancient(grid.before(grid.check_record, "compile.parquet")),
    output:
        grid.in_cell(grid.check_record),
    log:
        grid.in_cell(grid.check_record.replace(".parquet", ".log")),
    priority: 1001
    threads: grid.threads("check", CORES)
    resources:
        **grid.resources("check"),


use rule plan as time with:
    input:
        ancient(grid.before(grid.time_record, grid.check_record)),
    output:
        grid.in_cell(grid.time_record),
    log:
        grid.in_cell(grid.time_record.replace(".parquet", ".log")),
    priority: lambda wildcards: 1000 - int(wildcards.round)
    threads: grid.threads("time", CORES)
    resources:
        **grid.resources("time"),

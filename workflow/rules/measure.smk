# A cell's files are named by what they depend on, so their dates do not matter: hence ancient().
# Priorities put all compiling first, then the checks, then round 1 of every cell, then round 2.


rule cell:
    output:
        grid.in_cell("cell.json"),
    log:
        grid.in_cell("cell.log"),
    priority: 1003
    localrule: True
    conda:
        "../envs/shell.yaml"
    params:
        text=lambda wildcards: grid.cell_text(wildcards.cell),
    shell:
        "printf '%s\\n' {params.text:q} > {output:q}.$$ 2> {log:q} && mv -- {output:q}.$$ {output:q}"


rule compile:
    input:
        ancient(lambda wildcards: grid.before_compile(wildcards.cell)),
    output:
        grid.in_cell("compile.parquet"),
    log:
        grid.in_cell("compile.log"),
    priority: 1002
    conda:
        "../envs/shell.yaml"
    resources:
        host_share=lambda wildcards: grid.compile_share(wildcards.cell),
    params:
        python=PYTHON,
        cache=lambda wildcards: grid.cache,
        timeout_s=grid.options.timeout_s,
    shell:
        "{params.python:q} -Pm rematlab.measure.supervisor "
        "{output:q} {params.cache:q} {params.timeout_s} {input:q}"


use rule compile as plan with:
    input:
        ancient(rules.cell.output[0]),
    output:
        grid.in_cell("plan.parquet"),
    log:
        grid.in_cell("plan.log"),
    resources:
        host_share=lambda wildcards: grid.plan_share(wildcards.cell),


use rule compile as check with:
    input:
        ancient(rules.compile.output[0]),
    output:
        grid.in_cell(grid.check_record),
    log:
        grid.in_cell(grid.check_record.replace(".parquet", ".log")),
    priority: 1001
    resources:
        host_share=lambda wildcards: grid.check_share(wildcards.cell),


use rule compile as time with:
    input:
        ancient(rules.compile.output[0]),
        ancient(rules.check.output[0]),
    output:
        grid.in_cell(grid.time_record),
    log:
        grid.in_cell(grid.time_record.replace(".parquet", ".log")),
    priority: lambda wildcards: 1000 - int(wildcards.round)
    threads: workflow.cores
    resources:
        host_share=WHOLE_HOST,

# Priorities put all compiling first, then the checks, then round 1 of every cell, then round 2.


rule plan:
    output:
        touch(jobs.marker("plan")),
    log:
        jobs.marker("plan.log"),
    priority: 1003
    conda:
        "../envs/shell.yaml"
    threads: jobs.threads("plan", CORES)
    resources:
        **jobs.resources("plan"),
    params:
        python=PYTHON,
        arguments=jobs.arguments("plan"),
    shell:
        "{params.python:q} -Pm rematlab.measure.job --last-try={resources.last_try} "
        "{params.arguments:q} 2>&1 | tee -- {log:q} >&2"


use rule plan as compile with:
    input:
        jobs.after("compile"),
    output:
        touch(jobs.marker("compile")),
    log:
        jobs.marker("compile.log"),
    priority: 1002
    group:
        jobs.group
    threads: jobs.threads("compile", CORES)
    resources:
        **jobs.resources("compile"),
    params:
        python=PYTHON,
        arguments=jobs.arguments("compile"),


use rule plan as check with:
    input:
        jobs.after("check"),
    output:
        touch(jobs.marker("check")),
    log:
        jobs.marker("check.log"),
    priority: 1001
    threads: jobs.threads("check", CORES)
    resources:
        **jobs.resources("check"),
    params:
        python=PYTHON,
        arguments=jobs.arguments("check"),


use rule plan as time with:
    input:
        jobs.after("time"),
    output:
        touch(jobs.marker("time-{round}")),
    log:
        jobs.marker("time-{round}.log"),
    priority: lambda wildcards: 1000 - int(wildcards.round)
    threads: jobs.threads("time", CORES)
    resources:
        **jobs.resources("time"),
    params:
        python=PYTHON,
        arguments=jobs.arguments("time"),

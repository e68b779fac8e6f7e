localrules:
    convergence,


# Only the marker is an output, so that an interrupted run keeps its checkpoints and resumes.
rule train:
    output:
        touch(grid.path("convergence", "{run}", "done")),
    log:
        grid.path("convergence", "{run}", "train.log"),
    conda:
        "../envs/shell.yaml"
    threads: grid.options.cluster_cores if grid.tries else CORES or 1
    resources:
        **jobs.training_resources(),
    params:
        python=PYTHON,
        config=lambda wildcards: grid.options.convergence,
        policy=lambda wildcards: grid.runs[wildcards.run],
        folder=subpath(output[0], parent=True),
        place="cluster" if grid.tries else "here",
    shell:
        "REMATLAB_PLACE={params.place} {params.python:q} -Pm rematlab train {params.config:q} "
        "-o {params.folder:q} --policy {params.policy:q} > {log:q} 2>&1"


rule convergence:
    input:
        jobs.markers(),
        jobs.outdated("tables"),
        grid.stamp("tables"),
        page=rules.render.output.page,
        done=[grid.path("convergence", run, "done") for run in grid.runs],
        script=ancient(workflow.source_path("../scripts/convergence.py")),
    output:
        touch(temp(grid.path(".rematlab", marker_of(grid.runs)))),
    log:
        grid.path(".rematlab", "logs", "convergence.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
        folder=lambda wildcards: grid.path(),
    shell:
        "{params.python:q} -P {input.script:q} {params.folder:q} {input.done:q} && "
        "{params.python:q} -Pm rematlab report -- {params.folder:q} 2>&1 | tee -- {log:q}"

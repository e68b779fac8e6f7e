localrules:
    stamp,
    tables,
    render,
    verdict,
    figures,


# Only the newest stamp of a kind exists, so going back to an earlier config is a change too.
rule stamp:
    output:
        grid.path(".rematlab", "stamps", "{kind}", "{version}"),
    log:
        grid.path(".rematlab", "logs", "stamp-{kind}-{version}.log"),
    conda:
        "../envs/shell.yaml"
    params:
        folder=subpath(output[0], parent=True),
    shell:
        "rm -f -- {params.folder:q}/* 2> {log:q} && touch -- {output:q}"


# update() keeps Snakemake from deleting the last run's tables before they are archived.
rule tables:
    input:
        jobs.markers(),
        grid.stamp("tables"),
    output:
        summary=update(grid.path("summary.parquet")),
        steps=update(grid.path("steps.parquet")),
        residuals=update(grid.path("residuals.parquet")),
        timeline=update(grid.path("timeline.parquet")),
        csv=report(grid.path("summary.csv"), caption="../report/summary.rst", category="Tables"),
    log:
        grid.path(".rematlab", "logs", "tables.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
        folder=subpath(output.summary, parent=True),
    shell:
        "{params.python:q} -Pm rematlab.flow {params.folder:q} 2>&1 | tee -- {log:q}"


rule render:
    input:
        rules.tables.output.summary,
        grid.stamp("report"),
    output:
        page=report(grid.path("report.html"), caption="../report/page.rst", category="Report"),
        figures=report(
            directory(grid.path("figures")),
            patterns=["{name}.png"],
            caption="../report/figure.rst",
            category="Figures",
        ),
    log:
        grid.path(".rematlab", "logs", "render.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
        folder=subpath(output.page, parent=True),
    shell:
        "{params.python:q} -Pm rematlab report -- {params.folder:q} > {log:q}"


# A job of its own, since Snakemake would delete the report of a job that fails.
rule verdict:
    input:
        summary=rules.tables.output.summary,
        page=rules.render.output.page,
    output:
        touch(grid.path(".rematlab", "passed")),
    log:
        grid.path(".rematlab", "logs", "verdict.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
    shell:
        "{params.python:q} -Pm rematlab.results.verdict {input.summary:q} 2>&1 | tee -- {log:q}"


# It has no input, so it can never cause a measurement.
rule figures:
    log:
        grid.path(".rematlab", "logs", "figures.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
        folder=lambda wildcards: grid.path(),
    shell:
        "{params.python:q} -Pm rematlab report -- {params.folder:q} 2>&1 | tee -- {log:q}"

localrules:
    outdated,
    stamp,
    tables,
    render,
    verdict,
    figures,


# Snakemake goes by dates, and cannot see that a file is cut short.
rule outdated:
    output:
        touch(jobs.marker("outdated-{kind}", "run")),
    log:
        grid.path(".rematlab", "logs", "outdated-{kind}.log"),
    conda:
        "../envs/shell.yaml"
    shell:
        "true > {log:q}"


# Only the newest stamp of a kind exists, so going back to an earlier config is a change too.
rule stamp:
    input:
        lambda wildcards: jobs.outdated(wildcards.kind),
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


# update() keeps Snakemake from deleting a file, which is yet to be archived or may be the user's.
rule tables:
    input:
        jobs.markers(),
        jobs.confirmation(),
        jobs.outdated("tables"),
        grid.stamp("tables"),
        script=ancient(workflow.source_path("../scripts/tables.py")),
    output:
        summary=update(grid.path("summary.parquet")),
        steps=update(grid.path("steps.parquet")),
        residuals=update(grid.path("residuals.parquet")),
        timeline=update(grid.path("timeline.parquet")),
        csv=report(
            update(grid.path("summary.csv")), caption="../report/summary.rst", category="Tables"
        ),
    log:
        grid.path(".rematlab", "logs", "tables.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
        folder=subpath(output.summary, parent=True),
    shell:
        "{params.python:q} -P {input.script:q} {params.folder:q} 2>&1 | tee -- {log:q}"


# figures/ is no output, since Snakemake would delete it whole. Its own report shows copies.
rule render:
    input:
        rules.tables.output.summary,
        jobs.outdated("report"),
        grid.stamp("report"),
        script=ancient(workflow.source_path("../scripts/pictures.py")),
    output:
        page=report(
            update(grid.path("report.html")), caption="../report/page.rst", category="Report"
        ),
        latex=update(grid.path("table.tex")),
        markdown=update(grid.path("table.md")),
        figures=report(
            directory(grid.path(".rematlab", "figures")),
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
        "{params.python:q} -Pm rematlab report -- {params.folder:q} > {log:q} && "
        "{params.python:q} -P {input.script:q} {params.folder:q} {output.figures:q}"


# While there is no figures/, and so nothing in it to lose, it can be asked for by its path.
if not os.path.lexists(grid.path("figures")):

    rule figures_folder:
        input:
            jobs.outdated("report"),
            rules.render.output.page,
        output:
            update(directory(grid.path("figures"))),
        log:
            grid.path(".rematlab", "logs", "figures_folder.log"),
        localrule: True
        conda:
            "../envs/shell.yaml"
        shell:
            "mkdir -p -- {output:q} 2> {log:q}"


# A job of its own, since Snakemake would delete the report of a job that fails.
rule verdict:
    input:
        summary=rules.tables.output.summary,
        page=rules.render.output.page,
        script=ancient(workflow.source_path("../scripts/verdict.py")),
    output:
        touch(grid.path(".rematlab", "passed")),
    log:
        grid.path(".rematlab", "logs", "verdict.log"),
    conda:
        "../envs/shell.yaml"
    params:
        python=PYTHON,
    shell:
        "{params.python:q} -P {input.script:q} {input.summary:q} 2>&1 | tee -- {log:q}"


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

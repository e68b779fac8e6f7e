site_name: rematlab
site_dir: dist/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - concepts.md
  - Guides:
      - guides/fit.md
      - guides/study.md
      - guides/size.md
      - guides/choose.md
      - guides/models.md
      - guides/train.md
      - guides/cluster.md
  - trust.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/policies.md
      - reference/models.md
      - reference/cards.md
      - reference/results.md
      - reference/training.md
      - reference/python.md
      - reference/limits.md
      - reference/verify.md
  - internals.md
  - benchmarks.md
  - development.md

site_name: remat
site_description: Fit a JAX training step in memory, with its gradients unchanged.
site_dir: build/site
hooks: [.ci/manual.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, toc: { permalink: true }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            filters: ["!^_"]
            heading_level: 2
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - remat: index.md
  - Tutorial:
      - fit.md
      - notebooks.md
  - How-to guides:
      - accelerators.md
      - testing.md
      - model-libraries.md
      - budgets.md
      - reports.md
      - regions.md
      - loops.md
      - pipelines.md
      - automatic-stages.md
      - several-hosts.md
      - porting.md
  - Reference:
      - api.md
      - docstrings.md
      - plans.md
      - tiling.md
      - policies.md
      - schedules.md
      - nodes.md
      - meshes.md
      - trees.md
      - limits.md
      - benchmarks.md
      - CHANGELOG.md
  - Internals:
      - architecture.md
      - CONTRIBUTING.md

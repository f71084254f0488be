site_name: ema_jax
nav:
  - index.md
  - schedules.md
  - wrappers.md
  - frameworks.md
  - trainers.md
  - migrating.md
  - switching.md
  - checkpoints.md
  - averaging.md
  - formats.md
  - large-runs.md
  - scale.md
  - posthoc.md
  - porting.md
  - evidence.md
  - benchmarks.md
  - api.md
  - architecture.md
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: true
            docstring_section_style: list
            show_root_toc_entry: false
            show_source: false

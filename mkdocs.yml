site_name: ema_jax
nav:
  - While you train:
      - index.md
      - schedules.md
      - frameworks.md
      - keras.md
      - trainers.md
      - migrating.md
      - checkpoints.md
      - scale.md
  - From checkpoints:
      - averaging.md
      - posthoc.md
      - large-runs.md
  - Reference:
      - rules.md
      - formats.md
      - wrappers.md
      - porting.md
      - api.md
  - Background:
      - evidence.md
      - benchmarks.md
      - architecture.md
      - peers.md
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

site_name: losscast
site_description: Predict SGD's loss curve without training.
site_dir: site
# The manual is read from a directory, with no server and no network.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  palette:
    primary: blue grey
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [style.css]

validation:
  nav:
    omitted_files: warn
  links:
    anchors: warn
    unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            members_order: source
            # Solvers call these methods, and users do not.
            filters: ["!^(_|get_test_covariance|penalty_gradient|prepared|felt|listed_steps)"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Conventions and results: conventions.md
  - Guide:
      - Least squares: least-squares.md
      - Adam, sign SGD and Lion: adaptive.md
      - Any loss: dmft.md
      - Simulation: simulation.md
      - Studies and scaling laws: studies.md
      - Fitting real logs: fitting.md
      - Sweeps: sweeps.md
  - Reference:
      - Command line: command-line.md
      - Supported combinations: support.md
      - Benchmarks: benchmarks.md
      - API: api.md
  - Development:
      - Architecture: architecture.md
      - Least-squares equations: theory.md
      - Mean-field equations: dmft-theory.md

site_name: ood-pipeline
site_description: Out-of-distribution detection for image classifiers
strict: true
exclude_docs: "*.py"
hooks: [docs/generated.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/signatures.py]
            inherited_members: true
            show_bases: false
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            members_order: alphabetical
            filters: ["!^_"]

nav:
  - Guide:
      - index.md
      - auto.md
      - tutorial.md
      - python.md
      - choosing.md
      - detectors.md
      - monitoring.md
      - dashboard.md
      - glossary.md
  - Topics:
      - sources.md
      - models.md
      - training.md
      - expand.md
      - scores.md
      - compare.md
      - reliability.md
      - audit.md
      - importing.md
      - experiments.md
      - store.md
      - scaling.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/python.md
      - reference/commands.md

# `make docs` builds this. Paths in `nav` start at the repository's root, which docs/site/hooks.py arranges.
site_name: torch_lm_utils
site_dir: build/site
use_directory_urls: false  # So that the pages open from disk.
strict: true
hooks: [docs/site/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  *.py
  LICENSE

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [docs/site/wide.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # An entry may describe several.
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Get started: [docs/install.md, docs/notebooks.md, docs/cli.md]
  - Adapters: [docs/adapters.md, docs/training.md, docs/adapter-formats.md]
  - Chunks and devices: [docs/chunks.md, docs/programs.md, docs/export.md]
  - Experiments: [docs/sessions.md, docs/inside.md, docs/modules.md, docs/evaluation.md]
  - Text: [docs/generation.md, docs/pictures.md, docs/drafts.md, docs/serving.md]
  - Models: [docs/models.md, docs/gguf.md, docs/quantization.md, docs/gpu.md]
  - Tensors: [docs/storage.md, docs/external-weights.md, docs/ops.md]
  - Notebooks:
      - notebooks/1-tour.ipynb
      - notebooks/2-adapters.ipynb
      - notebooks/3-chunks.ipynb
      - notebooks/4-images.ipynb
      - notebooks/5-inside.ipynb
      - notebooks/6-training.ipynb
  - Reference: [docs/api.md, docs/benchmarks.md, CHANGELOG.md]
  - Development: [CONTRIBUTING.md, docs/architecture.md]

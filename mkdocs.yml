site_name: opreg
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks: [tools/mkdocs_hooks.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: reference/operators/*

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The builders, layers and optimizers' signatures are made as their modules load.
            force_inspection: true
            docstring_style: null
            filters: public
            extensions: [tools/mkdocs_hooks.py]
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true

nav:
  - Overview: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - Guides:
      - pytorch.md
      - large-tables.md
      - migrating.md
      - inference.md
      - writing-operators.md
  - Topics:
      - models.md
      - training.md
      - optimizers.md
      - embeddings.md
      - distributed.md
      - files.md
      - onnx.md
      - onnx-export.md
      - testing.md
      - command-line.md
      - cuda.md
  - Reference:
      - reference/api/opreg.md
      - reference/api/torch.md
      - reference/api/nets.md
      - reference/api/models.md
      - reference/api/training.md
      - reference/api/files.md
      - reference/api/testing.md
      - reference/operators/index.md
      - reference/onnx-operators.md
  - About:
      - performance.md
      - reliability.md
      - architecture.md

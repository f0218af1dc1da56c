site_name: prunelab
theme: readthedocs
strict: true
use_directory_urls: false  # so that the site also opens from its folder
hooks: [docs/site.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warnings: false}
            filters: ["!^_", "!^on_", "!^(setup|teardown|state_dict|load_state_dict)$"]  # Lightning's hooks
nav:
  - Home: README.md
  - Start:
      - Tutorial: docs/tutorial.md
      - Choosing: docs/choosing.md
  - Guides:
      - Combine stages: docs/stages.md
      - Serve a smaller encoder: docs/encoders.md
      - Serve a smaller image classifier: docs/vision.md
      - Work within your memory: docs/large-models.md
      - Reproduce a paper's table: docs/reproducing.md
      - Run on a Slurm cluster: docs/slurm.md
      - Write a stage or a method: docs/extending.md
      - Work from Python: docs/python.md
  - Reference:
      - docs/config.md
      - docs/pruning.md
      - docs/rotating.md
      - docs/shrinking.md
      - docs/families.md
      - docs/fine-tuning.md
      - docs/data.md
      - docs/runs.md
      - docs/formats.md
      - docs/sweeps.md
      - docs/distributed.md
      - docs/api.md
      - CHANGELOG.md
  - Evidence:
      - docs/results.md
      - experiments/lottery/README.md
      - experiments/gradual/README.md
      - experiments/sparse_training/README.md
  - Develop:
      - docs/architecture.md
      - CONTRIBUTING.md

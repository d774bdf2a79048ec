site_name: Waypost
site_description: Saves, keeps and resumes the checkpoints of a training run.
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages also open from a folder.
hooks: [scripts/docs_hook.py]
watch: [README.md, CONTRIBUTING.md, python/waypost]
extra_css: [site.css]
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme's fonts would come from a CDN.
  palette:
    primary: blue grey
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      # Also at dots and brackets, so that "rewind" finds `run.rewind(step)`.
      separator: '[\s\-,:;=()\[\]"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # The sources are parsed, so nothing is built or imported.
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - First steps:
      - getting-started.md
      - moving.md
      - upgrading.md
  - Every run:
      - resuming.md
      - keeping.md
      - batches.md
      - cost.md
  - Looking after runs:
      - divergence.md
      - disk.md
      - sweeps.md
      - watching.md
      - mirror.md
  - Frameworks:
      - lora.md
      - transformers.md
      - accelerate.md
      - lightning.md
      - jax.md
  - Clusters:
      - gpus.md
      - distributed.md
      - slurm.md
      - ray.md
  - Other uses:
      - store.md
      - compat.md
      - cpp.md
      - libtorch.md
  - Reference:
      - api.md
      - cli.md
      - runs.md
      - tracking.md
      - drill.md
      - files.md
      - layouts.md
      - file-systems.md
      - versions.md
  - Internals:
      - guarantees.md
      - benchmarks.md
      - scaling.md
      - format.md
      - architecture.md
      - source/CONTRIBUTING.md

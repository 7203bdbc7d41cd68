# `make docs` builds the manual into out/site. docs/hooks.py adds the pages that are not in docs/.
site_name: gymbal
site_dir: out/site
use_directory_urls: false # so that the site also opens from a folder
exclude_docs: hooks.py
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  files/

theme:
  name: readthedocs
  highlightjs: false # it would be fetched at each visit
extra_css: [site.css, pygments.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/hooks.py:FencedDoctests]
            filters: ["!^_"]
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - gymbal: index.md
      - tutorial.md
      - Changelog: changelog.md
  - Guides:
      - guides/speed-up.md
      - guides/fast-simulator.md
      - guides/resume-and-plan.md
      - guides/jax.md
      - guides/self-play.md
      - guides/demonstrations.md
      - guides/migrating.md
      - guides/glue.md
  - Environments:
      - reference/contract.md
      - reference/wrappers.md
      - reference/workers.md
      - reference/snapshots.md
      - reference/faults.md
  - Simulators:
      - reference/sources.md
      - reference/compiled.md
      - reference/mujoco.md
      - reference/jax.md
      - reference/randomize.md
      - reference/check.md
  - Learning:
      - reference/trainers.md
      - reference/pipelines.md
      - reference/transforms.md
      - reference/evaluation.md
  - Data and robots:
      - reference/datasets.md
      - reference/recording.md
      - reference/robot.md
      - reference/export.md
  - Tools and formats:
      - reference/command.md
      - reference/files.md
      - reference/extending.md
  - API:
      - api/core.md
      - api/wrappers.md
      - api/transforms.md
      - api/trainers.md
      - api/evaluation.md
      - api/datasets.md
      - api/robot.md
      - api/simulators.md
      - api/testing.md
  - About:
      - speed.md
      - design.md
      - development.md

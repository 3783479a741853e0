site_name: fljax
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages open as files, without a server
hooks: [scripts/site_pages.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warnings: false}  # tests/test_docstrings.py holds the arguments

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as code hosts name headings

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - How to:
      - guides/first-comparison.md
      - guides/tutorial.md
      - guides/from-pytorch.md
      - guides/add-a-rule.md
      - guides/add-an-attack.md
      - guides/own-data.md
      - guides/own-model.md
      - guides/privacy.md
      - guides/gossip.md
      - guides/personal.md
      - guides/regression.md
      - guides/logging.md
      - guides/accelerators.md
      - guides/paper-table.md
      - guides/audit.md
  - Manual:
      - study-file.md
      - tuning.md
      - extending.md
      - clients.md
      - privacy.md
      - imperfect.md
      - federation.md
      - methods.md
      - models.md
      - pytorch.md
      - pretrained.md
      - datasets.md
      - tables.md
      - text.md
      - metrics.md
      - results.md
      - report.md
      - scaling.md
      - robustfl-bench.md
      - architecture.md
      - glossary.md
      - changelog.md
  - Measurements:
      - findings.md
      - leaderboard.md
      - which-rule.md
      - backdoors.md
      - reproduced.md
      - attention.md
      - performance.md
  - API reference:
      - api/fljax.md
      - api/aggregators.md
      - api/attacks.md
      - api/check.md
      - api/data.md
      - api/metrics.md
      - api/models.md
      - api/options.md
      - api/report.md
      - api/tree.md

# The manual as a site. scripts/docs builds it. docs/index.md lists the same pages in the same order.
site_name: Stepwell
site_description: A parameter and optimizer server that survives kill -9
site_dir: build/site
use_directory_urls: false # So that the pages can be opened as files, with no web server.

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - When to use Stepwell: choosing.md
  - Guides:
      - PyTorch: pytorch.md
      - Hugging Face: huggingface.md
      - Lightning: lightning.md
      - JAX: jax.md
      - Python and NumPy: python.md
      - C++: cpp-client.md
      - Burn: burn.md
      - Modes: modes.md
      - DiLoCo: diloco.md
      - Embedding tables: tables.md
      - Publishing weights: publishing.md
      - Importing and exporting: files.md
  - Operate:
      - Deployment: deployment.md
      - Kubernetes: kubernetes.md
      - Security: security.md
      - Sizing: sizing.md
      - Sharding: sharding.md
      - Standbys: standbys.md
      - Arbiters: arbiters.md
      - Backups: backups.md
      - Monitoring: monitoring.md
      - Memory log: memory-log.md
      - Operations: operations.md
  - Reference:
      - Guarantees: guarantees.md
      - Performance: performance.md
      - Python API: python-api.md
      - Command line: cli.md
      - Configuration: configuration.md
      - Metrics: metrics.md
      - Optimizers: optimizers.md
      - Protocol: protocol.md
      - Changelog: CHANGELOG.md
  - Internals:
      - Architecture: architecture.md
      - Replication: replication.md
      - Storage: storage.md
      - Testing: testing.md
      - Contributing: CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default fonts come from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that one link works both there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

hooks:
  - scripts/lib/mkdocs_hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client/python]
          options:
            allow_inspection: false # Read the source, so that no framework has to be installed.
            extensions: [griffe_sphinx]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

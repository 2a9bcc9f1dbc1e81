site_name: fedstack
site_description: A federated-learning simulator that trains clients in stacks
use_directory_urls: false
hooks: [docs/tools/site_hooks.py]
exclude_docs: tools/
not_in_nav: source/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Coming from Flower or pfl: flower-and-pfl.md
  - Guides:
      - your-data.md
      - language-models.md
      - changing-data.md
      - forgetting.md
      - privacy-audits.md
      - your-algorithm.md
      - your-components.md
      - python.md
      - sweeps.md
      - reports.md
      - runs.md
      - predicting.md
      - platforms.md
      - ascend.md
  - What is built in:
      - algorithms.md
      - data.md
      - components.md
      - attacks.md
      - privacy.md
      - self-supervised.md
      - text-detection.md
  - Reference:
      - configuration.md
      - All keys: keys.md
      - formats.md
      - tasks.md
      - Python API: api.md
      - algorithm-api.md
      - component-api.md
      - metrics.md
      - sweep-options.md
      - report-options.md
      - run-checks.md
      - devices.md
      - files.md
      - glossary.md
  - Evidence and design:
      - reproductions.md
      - performance.md
      - architecture.md
      - contributing.md
      - changelog.md

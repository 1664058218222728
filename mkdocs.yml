site_name: kvstate
site_description: An event-sourced manager for the paged KV cache of an LLM inference engine
use_directory_urls: false  # so that site/index.html opens without a server
hooks: [docs/hooks.py]
extra_css: [site.css]
exclude_docs: |
  /hooks.py
  __pycache__/

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

nav:
  - Start:
      - Overview: index.md
      - start/install.md
      - start/first-cache.md
      - start/one-request.md
      - start/glossary.md
  - Guides:
      - Serve a model:
          - guides/vllm.md
          - guides/transformers.md
          - guides/hybrid.md
          - guides/recurrent.md
      - Build an engine:
          - guides/engine.md
          - guides/capacity.md
          - guides/scheduling.md
          - guides/beams.md
          - guides/failures.md
      - Connect it to kernels:
          - guides/pool.md
          - guides/cuda.md
          - guides/own-tables.md
          - guides/tensor-parallel.md
      - Control what is cached:
          - guides/reuse.md
          - guides/retention.md
          - guides/eviction.md
          - guides/custom-policy.md
          - guides/queue.md
          - guides/tenants.md
      - Move and save KV:
          - guides/transfers.md
          - guides/restarts.md
          - guides/stores.md
      - Watch and debug:
          - guides/log.md
          - guides/metrics.md
          - guides/debugging.md
          - guides/prompts.md
          - guides/report.md
          - guides/queries.md
      - Size a cache:
          - guides/sizing.md
          - guides/what-if.md
      - Route requests:
          - guides/routers.md
          - guides/mirror.md
      - Check another engine:
          - guides/audit.md
          - guides/test-kit.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/events.md
      - reference/metrics.md
      - reference/answers.md
      - reference/results.md
      - Formats:
          - reference/traces.md
          - reference/log-format.md
          - reference/kv-format.md
          - reference/router-format.md
  - Internals:
      - internals/architecture.md
      - internals/verification.md
      - internals/specification.md
      - internals/extending.md
      - internals/contributing.md
  - Figures: figures.md

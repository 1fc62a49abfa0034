site_name: tfagents_lite
site_dir: build/site
strict: true
hooks: [tools/site_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: {permalink: true, toc_depth: 3}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            filters: ["!^_"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
validation: {anchors: warn, omitted_files: warn}
not_in_nav: source/
nav:
  - Start here: index.md
  - Tutorials: [tutorial.md, tutorial-logs.md]
  - Guides:
      [troubleshooting.md, agents.md, envs.md, keras.md, command-line.md, learning-from-logs.md,
       offline.md, estimates.md, online.md, imitation.md, sparse-rewards.md, q-learning.md, deployment.md, extending.md]
  - Reference: [api.md, reference.md, results.md, performance.md, architecture.md]

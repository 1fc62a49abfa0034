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
  - Starting: [installing.md, tutorial.md, tutorial-logs.md, tutorial-bandit.md, migrating.md, glossary.md, troubleshooting.md]
  - Agents: [agents.md, defaults.md, bandits.md, q-learning.md, continuous-control.md]
  - Options: [when-mistakes-cost.md, lists.md, memory.md, sparse-rewards.md, hindsight.md, planning.md, keras.md]
  - Envs: [envs.md, screens.md, games.md, slow-envs.md]
  - Without a simulator: [learning-from-logs.md, catalogues.md, offline.md, estimates.md, imitation.md, online.md, journal.md]
  - Running: [command-line.md, deployment.md]
  - Reference: [api.md, reference.md, results.md, performance.md]
  - Internals: [architecture.md, extending.md]

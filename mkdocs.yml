site_name: copulahmm_jax
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            show_if_no_docstring: false
nav:
  - Getting started: index.md
  - Case study: case-study.md
  - Data:
      - Preparing admissions: data.md
      - Reading files: reading.md
  - Choosing a model:
      - Models: models.md
      - Margins: margins.md
      - Copulas: copulas.md
      - Covariates: covariates.md
      - Penalised splines: splines.md
      - Lags: lags.md
      - Random effects: random-effects.md
      - Continuous time: continuous-time.md
      - Rates that change: changing-rates.md
      - Stays that are not memoryless: stays.md
      - Latent classes: classes.md
  - Fitting:
      - Fitting and selecting: fitting.md
      - Choosing a solver: solvers.md
      - Priors and sampling: priors.md
      - Cores, GPUs and clusters: scale.md
  - After the fit:
      - Uncertainty: uncertainty.md
      - Effects and tests: effects.md
      - Checking a model: checking.md
      - Summaries and prediction: prediction.md
      - Validating risks: validation.md
      - Plots and reports: plots.md
  - Command line: command-line.md
  - Extending:
      - Pure functions: functions.md
      - Arrays: arrays.md
      - Your own parts: extending.md
  - Reference:
      - Coming from another library: peers.md
      - Glossary: glossary.md
      - The mathematics: mathematics.md
      - Performance: performance.md
      - Limits: limits.md
      - Model files: model-files.md
      - API: api.md

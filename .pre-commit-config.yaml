# These run the linters of the environment that `make lint` installs, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import layers
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, jupyter, toml]

# The tools come from .venv, at the versions in constraints.txt. `make test` sets it up.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: spec
        name: make spec
        entry: make spec
        language: system
        pass_filenames: false
        files: ^(spec/attnspec/|impl/|fixtures/|Makefile$|pyproject\.toml$|constraints\.txt$)

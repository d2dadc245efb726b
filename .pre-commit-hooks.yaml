# `language: system` runs the attnspec of the user's own environment, which has their torch and their imports.
- id: attnspec
  name: attnspec
  description: Check the targets of [tool.attnspec], or those in `args`, against Attention Is All You Need.
  entry: attnspec check
  language: system
  pass_filenames: false
  files: (\.py|\.ipynb|(^|/)pyproject\.toml)$

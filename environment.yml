# The packages and their versions stand once, in pyproject.toml.
name: uni3d
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - -e .[dev]

# From the top of a clone: conda env create -f environment.yml
name: etprof
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - .[tutorials]

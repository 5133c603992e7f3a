name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  TPU_COMPILER: 1

jobs:
  pinned:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, tools, pinned, newest, oldest, colab, compilers]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.11
            3.13
      - run: .ci/run ${{ matrix.stage }}

  # The commands that docs/maintaining.md gives for a machine without make.
  without-make:
    if: github.event_name != 'schedule'
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    env:
      JAX_PLATFORMS: cpu
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install -r requirements.txt
      - run: python -m pytest --nbmake -n 2

  full:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, tools, pinned, newest, oldest, colab, compilers]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.11
            3.13
      - run: .ci/run full ${{ matrix.stage }}

  # Pallas is experimental. This tells us when a new JAX has moved something.
  latest-jax:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Unpin JAX and NumPy
        run: sed -i -E 's/^(jax[^=]*|numpy)==[0-9.]+/\1/' requirements.txt pallas_lab/compilers/requirements.txt
      - run: .ci/run full newest && .ci/run compilers
        env:
          NEWEST_JAX: jax

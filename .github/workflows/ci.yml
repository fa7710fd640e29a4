name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Weekly, so that a new JAX release is noticed without a push.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: demo
          - target: test
            require-compilers: 1
          - target: test-jax-versions
          - target: test-maxtext
    env:
      SPLASH_ATTN_REQUIRE_LIBTPU: ${{ matrix.require-compilers }}
      SPLASH_ATTN_REQUIRE_PTXAS: ${{ matrix.require-compilers }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make ${{ matrix.target }}

name: Slow tests

on:
  schedule:
    - cron: "43 2 * * 2,5"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-slow:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      SPLASH_ATTN_REQUIRE_LIBTPU: 1
      SPLASH_ATTN_REQUIRE_PTXAS: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test-slow

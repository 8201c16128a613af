name: Test and publish the book

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest # Comes with the browser that the tests of the book need.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: ./run test
      # The tests have just shown that the stored outputs are what the notebooks compute.
      - run: ./run render
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site/_book

  linux-draws:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      digests: ${{ steps.draw.outputs.digests }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - id: draw
        run: |
          digests=$(python -m tests.digests 2)
          echo "digests=$digests" >>"$GITHUB_OUTPUT"

  same-draws:
    needs: linux-draws
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - shell: bash
        env:
          LINUX: ${{ needs.linux-draws.outputs.digests }}
        run: |
          echo "$LINUX" >linux.json
          python -m tests.digests 2 linux.json

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5

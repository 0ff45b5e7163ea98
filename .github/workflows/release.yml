# The logic is in ci/matrix, and the jobs come from ci/matrix.toml. See docs/releasing.md.
name: Release

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  CONTAINER_ENGINE: docker

jobs:
  test:
    runs-on: ubuntu-24.04
    env:
      _EVOFORMER_UNIT_CACHE: ${{ github.workspace }}/build/units
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - id: units
        uses: actions/cache/restore@v6
        with:
          path: build/units
          key: units-test-${{ hashFiles('csrc/**', 'evoformer/build/*.py', 'evoformer/**/units.py', 'evoformer/archs/families.py', 'ci/matrix.toml') }}
          restore-keys: units-test-
      - run: bash .ci/run
      - uses: actions/cache/save@v6
        if: github.ref == 'refs/heads/main' && steps.units.outputs.cache-hit != 'true'
        with:
          path: build/units
          key: ${{ steps.units.outputs.cache-primary-key }}

  plan:
    runs-on: ubuntu-24.04
    outputs:
      modules: ${{ steps.plan.outputs.modules }}
      wheels: ${{ steps.plan.outputs.wheels }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - id: plan
        run: ci/matrix plan --tag "$TAG" >>"$GITHUB_OUTPUT"
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}

  module:
    needs: plan
    runs-on: ubuntu-24.04
    env:
      _EVOFORMER_UNIT_CACHE: ${{ github.workspace }}/build/units
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.modules) }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - id: units
        uses: actions/cache/restore@v6
        # Any code that ran on main could have written the cache, so a release compiles afresh.
        if: github.ref_type != 'tag'
        with:
          path: build/units
          key: units-${{ matrix.job }}-${{ hashFiles('csrc/**', 'evoformer/build/*.py', 'evoformer/**/units.py', 'evoformer/archs/families.py', 'ci/matrix.toml') }}
          restore-keys: units-${{ matrix.job }}-
      - run: ci/matrix module "$TARGET"
        env:
          TARGET: ${{ matrix.target }}
      - uses: actions/cache/save@v6
        if: github.ref == 'refs/heads/main' && steps.units.outputs.cache-hit != 'true'
        with:
          path: build/units
          key: ${{ steps.units.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v7
        with:
          name: module-${{ matrix.job }}
          path: build/matrix/modules
          if-no-files-found: error

  wheel:
    needs: [plan, module]
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.wheels) }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/download-artifact@v8
        with: { pattern: module-*, path: build/matrix/modules, merge-multiple: true }
      - run: ci/matrix merge && ci/matrix wheel "$CPU"
        env:
          CPU: ${{ matrix.cpu }}
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.cpu }}
          path: build/matrix/wheels
          if-no-files-found: error

  assemble:
    needs: wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/download-artifact@v8
        with: { pattern: module-*, path: build/matrix/modules, merge-multiple: true }
      - uses: actions/download-artifact@v8
        with: { pattern: wheel-*, path: build/matrix/wheels, merge-multiple: true }
      - run: ci/matrix --url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME" assemble
      - uses: actions/upload-artifact@v7
        with: { name: release, path: dist/release, if-no-files-found: error }

  gpu:
    # Not for a pull request. One can edit this line, so docs/releasing.md has the runner's settings.
    if: vars.GPU_RUNNER != '' && github.event_name != 'pull_request'
    needs: assemble
    runs-on: ${{ vars.GPU_RUNNER }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/download-artifact@v8
        with: { name: release, path: dist/release }
      - run: ci/release/gpu-wheel
        env:
          TORCH: ${{ vars.GPU_TORCH }}

  github-release:
    # A site with no GPU runner skips that job. One that has a runner must pass it.
    # Each result is named, since a job that timed out is neither a failure nor a cancelled run.
    if: >-
      !cancelled() && github.ref_type == 'tag'
      && needs.test.result == 'success' && needs.assemble.result == 'success'
      && (needs.gpu.result == 'success' || needs.gpu.result == 'skipped' && vars.GPU_RUNNER == '')
    needs: [test, assemble, gpu]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with: { name: release, path: release }
      - run: gh release create "$GITHUB_REF_NAME" release/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  pypi:
    if: ${{ !cancelled() && needs.github-release.result == 'success' }}
    needs: github-release
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with: { name: release, path: release }
      - run: mkdir dist && mv release/*.whl "release/evoformer-${GITHUB_REF_NAME#v}.tar.gz" dist
      - uses: pypa/gh-action-pypi-publish@release/v1

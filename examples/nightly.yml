# Copy to .github/workflows/ of the repository that holds nightly.toml and results/.
# Each runner has a label such as gpu-mi300x, and `tune` with a ROCm build of torch on its PATH.
name: Nightly tuning

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

concurrency: nightly-tuning

permissions:
  contents: read

jobs:
  tune:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { sku: mi300x, tables: gfx942_cu304 }
          - { sku: mi355x, tables: gfx950_cu256 }
    runs-on: [self-hosted, "gpu-${{ matrix.sku }}"]
    timeout-minutes: 300 # above the config's budget
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Tune
        env:
          SKU: ${{ matrix.sku }}
        run: tune nightly nightly.toml --target "$SKU" --results results --summary "$GITHUB_STEP_SUMMARY"
      - name: Keep this GPU's tables, even after a failure
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.tables }}
          path: results/${{ matrix.tables }}

  propose:
    needs: tune
    if: ${{ !cancelled() }}
    runs-on: self-hosted
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: ${{ runner.temp }}/tonight
      - name: Merge and diff
        id: merge
        run: |
          mkdir -p results
          cp -r results "$RUNNER_TEMP/before"
          tune merge "$RUNNER_TEMP/tonight" -o results --on-conflict newest
          [ -n "$(git status --porcelain results)" ] || exit 0
          since=()
          if [ -n "$(git ls-files 'results/*.csv')" ]; then
            since=(--since "$RUNNER_TEMP/before")
            tune diff "$RUNNER_TEMP/before" results
          fi
          tune report --results results "${since[@]}" -o "$RUNNER_TEMP/report.html" -o "$RUNNER_TEMP/summary.md"
          echo changed=true >>"$GITHUB_OUTPUT"
      - if: steps.merge.outputs.changed
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: ${{ runner.temp }}/report.html
          overwrite: true
      - if: steps.merge.outputs.changed
        uses: peter-evans/create-pull-request@v7
        with:
          branch: nightly-tuning
          add-paths: results
          commit-message: Update the tuned tables
          title: Update the tuned tables
          body-path: ${{ runner.temp }}/summary.md

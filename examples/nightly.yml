# Copy to .github/workflows/ of the repository that holds nightly.toml and results/.
# Each GPU runner has Docker and a label such as gpu-mi300x. The repository variable TUNE_IMAGE names
# an image built from Dockerfile.tuning. `tuner` is our `tune`, a name that Ray takes too.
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
          # List only the GPUs that you have: a job waits a day for a runner that does not exist.
          # - { sku: mi355x, tables: gfx950_cu256 }
    runs-on: [self-hosted, "gpu-${{ matrix.sku }}"]
    container:
      image: ${{ vars.TUNE_IMAGE }}
      options: --device /dev/kfd --device /dev/dri --group-add video --ipc host --security-opt seccomp=unconfined
      volumes:
        - tune-cache:/cache # compiled kernels and the toolchain outlive the job
      env:
        XDG_CACHE_HOME: /cache
    timeout-minutes: 360 # the config's budget, and time to verify the export
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Tune
        env:
          SKU: ${{ matrix.sku }}
        run: >
          tuner nightly nightly.toml --target "$SKU" --results results --export export
          --summary "$GITHUB_STEP_SUMMARY"
      - name: Keep this GPU's tables, even after a failure
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.tables }}
          path: results/${{ matrix.tables }}
      - name: Keep the verified export, for the server's image
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: export-${{ matrix.sku }}
          path: export

  propose:
    needs: tune
    if: ${{ !cancelled() }}
    runs-on: self-hosted
    container: ${{ vars.TUNE_IMAGE }}
    defaults:
      run:
        shell: bash
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: gfx*
          path: tonight
      - name: Merge and diff
        id: merge
        run: |
          git config --global --add safe.directory "$PWD"
          mkdir -p results
          cp -r results "$RUNNER_TEMP/before"
          tuner merge tonight -o results --on-conflict newest
          [ -n "$(git status --porcelain results)" ] || exit 0
          since=()
          if [ -n "$(git ls-files 'results/*.csv')" ]; then
            since=(--since "$RUNNER_TEMP/before")
            tuner diff "$RUNNER_TEMP/before" results
          fi
          tuner report --results results "${since[@]}" -o report.html -o summary.md
          echo changed=true >>"$GITHUB_OUTPUT"
      - if: steps.merge.outputs.changed
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: report.html
          overwrite: true
      - if: steps.merge.outputs.changed
        uses: peter-evans/create-pull-request@v7
        with:
          branch: nightly-tuning
          add-paths: results
          commit-message: Update the tuned tables
          title: Update the tuned tables
          body-path: summary.md

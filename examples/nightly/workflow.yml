# Copy this to .github/workflows/. Timings compare only on the same kind of hardware, so it wants a
# runner of your own, with Modelyard installed, and nightly.baselines.json committed from there.
name: Nightly regression

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly-regression

jobs:
  regress:
    runs-on: self-hosted
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Run the suite
        run: modelyard regress nightly.toml --strict --junit junit.xml --markdown summary.md --logs logs
      - name: Show the summary
        if: ${{ always() && hashFiles('summary.md') != '' }}
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly
          path: |
            junit.xml
            logs

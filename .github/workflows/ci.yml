name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  stage:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        stage: [tests, lint, slow, huggingface, trainers, gpu, notebooks, wheel, newest, lowest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default.
          python-version: |
            3.13
            3.12
            3.11
      - name: Allow `unshare -rn`, which leaves the trainers and the bucket tests loopback alone
        if: matrix.stage == 'trainers' || matrix.stage == 'slow'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run ${{ matrix.stage }}
        env:
          UV_TORCH_BACKEND: cpu # Or torch brings several GB of CUDA.

# Copy this to .github/workflows/. requirements.txt pins edgeship and what your models import. deploy.yaml has:
#   package: {registry: ghcr.io/owner-in-lower-case, tag: "${GITHUB_SHA:-dev}"}
#   devices: {cam-01: {…, identity_file: "${KEYS}/id", known_hosts: "${KEYS}/known_hosts"}}
name: ship
on:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  build:  # runs the models' code, and holds no secret
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12", cache: pip}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/edgeship
          key: edgeship-${{ github.sha }}
          restore-keys: edgeship-
      - run: pip install -r requirements.txt
      - run: edgeship package --out build
      - uses: actions/upload-artifact@v4
        with: {name: build, path: build}

  publish:  # reaches the devices, and runs none of the models' Python
    needs: build
    runs-on: [self-hosted, linux]
    concurrency: devices
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v4
        with: {name: build, path: build}
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - name: Validate on the devices, and publish what passes
        env:
          KEYS: ${{ runner.temp }}
          DEVICE_KEY: ${{ secrets.DEVICE_KEY }}
          KNOWN_HOSTS: ${{ vars.KNOWN_HOSTS }}
        run: |
          (umask 077 && printenv DEVICE_KEY > "$KEYS/id")
          printenv KNOWN_HOSTS > "$KEYS/known_hosts"
          edgeship publish --from build --out checked
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: report, path: checked/report.*}

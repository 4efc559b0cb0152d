name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir wheels # its settings are in pyproject.toml
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: wheels

  images:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, rocm, vulkan]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build --file Containerfile --target "$TARGET" --tag pyllmtp .
      - run: docker run --rm --entrypoint pyllmtp pyllmtp demo
      - name: Push, if the variable REGISTRY names a registry that takes this repository's token
        if: vars.REGISTRY
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          TOKEN: ${{ github.token }}
        run: |
          image="$REGISTRY/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$TARGET"
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag pyllmtp "$image"
          docker push "$image"

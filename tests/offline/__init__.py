"""Testing on a GPU machine that has no network. See docs/internals/development.md."""

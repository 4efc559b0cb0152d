"""Finding, downloading and inspecting GGUF files."""

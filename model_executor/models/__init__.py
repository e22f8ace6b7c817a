"""Model families. Each reads its config.json into a `ModelSpec`, and imports no torch."""

"""The layers that a `ModelSpec` is built from. Each takes only its rank's slice of the weights."""

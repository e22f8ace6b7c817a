"""Turns a step plan into tokens: models, layers, kernels, caches, the sampler and the loader."""

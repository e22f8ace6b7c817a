"""Structured output: grammars for llguidance, and the masks that they give."""

"""Measures the product from outside, through `Engine` or HTTP."""

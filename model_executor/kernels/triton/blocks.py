"""Block arithmetic for launches. Triton's own helpers cost microseconds a call."""


def block_for(size: int, at_least: int = 1) -> int:
    """The smallest power of two that holds `size`. A dot needs `at_least=16`."""
    return max(1 << (size - 1).bit_length(), at_least)

"""Optimized implementations. Each function here is equivalent to a plain one, up to floating-point rounding."""

"""Numerical tests of `attention` and `attention_varlen`, through the public API."""

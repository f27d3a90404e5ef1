"""Tests of plans, which need no GPU and launch nothing."""

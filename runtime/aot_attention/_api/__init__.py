"""The public functions. Each sorts its arguments for the call path, and no more."""

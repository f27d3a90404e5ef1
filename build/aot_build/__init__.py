"""Compiles the manifest into cubins and their index."""

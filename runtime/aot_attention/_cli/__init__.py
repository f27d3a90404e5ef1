"""The commands of `python -m aot_attention`. Each returns its exit status."""

"""Other libraries' functions, with their signatures and conventions. See docs/compat.md.

Import `flash_attn`, `flash_attn_3` or `flash_mla` from here. Each needs torch.
"""

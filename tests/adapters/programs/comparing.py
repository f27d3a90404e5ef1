"""Shared by the programs here, which know nothing of aot_attention."""


def compare(actual, expected, tolerance):
    """Both are dictionaries of tensors."""
    for name, theirs in expected.items():
        theirs = theirs.detach().float()
        error = float((actual[name].detach().float() - theirs).norm() / theirs.norm())
        print(f"{name}: relative error {error:.1e}")
        assert error < tolerance, name

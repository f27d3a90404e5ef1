"""Runs a program on aot-attention's kernels, or shows and checks the installation."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ._errors import Error

_COMMANDS = {
    "info": "show the driver, the GPUs and the kernels, and why any of them is unusable",
    "demo": "run one attention call and check it; with no GPU, show an H100's plan",
    "selftest": "run every kernel and every function, and check them against the reference",
}
_RUN = "run a Python program, with our kernels serving its FlashAttention and torch's attention"
_RUN_USAGE = "%(prog)s [-h] [--force] (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main(arguments: Sequence[str] | None = None, name: str = "aot-attention") -> int:
    parser = argparse.ArgumentParser(prog=name, description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, summary in _COMMANDS.items():
        commands.add_parser(command, help=summary, description=summary)
    run = commands.add_parser("run", help=_RUN, description=_RUN, usage=_RUN_USAGE)
    run.add_argument("--force", action="store_true", help="hide a real FlashAttention or FlashMLA")
    words = list(sys.argv[1:] if arguments is None else arguments)
    own = len(words)
    if words[:1] == ["run"]:  # What follows its own flags is for Python, whatever it looks like.
        own = next((i for i in range(1, own) if words[i] not in ("--force", "-h", "--help")), own)
    options = parser.parse_args(words[:own])
    if options.command == "run" and not words[own:]:
        run.error("give a script, or -m MODULE")
    given = (words[own:], options.force) if options.command == "run" else ()
    try:
        status: int = importlib.import_module(f"aot_attention._cli.{options.command}").main(*given)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main(name="python -m aot_attention"))

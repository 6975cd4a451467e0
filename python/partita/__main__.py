"""`python -m partita`: the commands that need Python. Their statuses are those of the trainer."""

import argparse
import os
import signal
import sys

from partita._convert import command as convert
from partita._errors import Error, printable
from partita._prepare import command as prepare

# Each module has `add_arguments(parser)` and `run(args)`, and its docstring is its help.
_COMMANDS = {"convert": convert, "prepare": prepare}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m partita")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, help=about, description=about))
    args = parser.parse_args(arguments)
    try:
        _COMMANDS[args.command].run(args)
    except (Error, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, Error) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as a missing PyTorch.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Drafts are removed.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())

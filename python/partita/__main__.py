"""`python -m partita`, and a wheel's `partita`. What needs no Python goes to the program."""

import argparse
import os
import signal
import sys
from importlib import import_module

from partita._errors import Error, printable
from partita._program import find_program, program_environment, require_program

# Each module has `add_arguments(parser)` and `run(args)`, and its docstring is its help.
_COMMANDS = {"prepare": "partita._prepare.command", "convert": "partita._convert.command"}


def _run(arguments: list[str]) -> None:
    own = [name for name in _COMMANDS if [name] == arguments[:1]]
    wants_help = arguments in ([], ["-h"], ["--help"])
    if not own and (find_program() or not wants_help):
        program = require_program()
        os.execve(program, [program, *arguments], program_environment())
    parser = argparse.ArgumentParser(prog="partita")
    commands = parser.add_subparsers(required=True)
    for name in own or _COMMANDS:
        module = import_module(_COMMANDS[name])
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(arguments)
    args.run(args)


def main(arguments: list[str] | None = None) -> int:
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except (Error, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, Error) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def start() -> None:
    """`main`, with what only a whole process may set."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as a missing PyTorch.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Drafts are removed.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())


if __name__ == "__main__":
    start()

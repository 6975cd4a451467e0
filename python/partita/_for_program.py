"""What the `partita` program asks of Python. Standard output takes the answer, or the refusal."""

import argparse
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

import partita
from partita._errors import Error, printable
from partita._hub import fetch


def _convert(args: argparse.Namespace) -> str:
    print(f"Converting {printable(args.model)}, which is needed only once", file=sys.stderr)
    if args.output:
        Path(args.output).parent.mkdir(parents=True, exist_ok=True)
    return str(
        partita.convert(args.model, args.seq, trust_remote_code=args.code, output=args.output)
    )


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("request", choices=["fetch", "convert"])
    parser.add_argument("model")
    parser.add_argument("--weights", action="store_true")
    parser.add_argument("--code", action="store_true")
    parser.add_argument("--output")
    parser.add_argument("--seq", type=int)
    args = parser.parse_args()
    try:
        with redirect_stdout(sys.stderr):
            if args.request == "convert":
                answer = _convert(args)
            else:
                answer = str(fetch(args.model, weights=args.weights, code=args.code))
        status = 0
    except (Error, OSError) as error:
        answer, status = printable(str(error)), 2 if isinstance(error, Error) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    sys.stdout.buffer.write(os.fsencode(answer))
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Drafts are removed.
    sys.exit(main())

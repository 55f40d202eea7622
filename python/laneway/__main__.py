"""The `laneway` command, which is a program inside this package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = str(Path(__file__).parent / "bin/laneway")
    # Python ignores these, and a program of `laneway run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()

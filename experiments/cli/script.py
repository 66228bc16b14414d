"""The `captionrl` script, which has its process to itself."""

import atexit
import os
import sys

from experiments.cli.commands import main

# Python takes two seconds to free torch's modules. These commands run no reward or metric that may hold a file open.
SKIP_TEARDOWN = ("caption", "explain")


def run() -> None:
    if not set(sys.argv[1:2]) & set(SKIP_TEARDOWN):
        return main()
    atexit.register(_exit_at_once)  # before any library's handler, so it runs after them
    try:
        main()
    except BaseException as ending:
        if not isinstance(ending, SystemExit) or ending.code:
            atexit.unregister(_exit_at_once)
        raise


def _exit_at_once() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)

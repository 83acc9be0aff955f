"""The `pdisco` command. Each subcommand imports JAX only when it runs, so that help is instant."""

import argparse
import atexit
import gc
import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from pdisco_jax.cli import options
from pdisco_jax.runtime.errors import WRITE_FAULTS, UserError
from pdisco_jax.runtime.interruptions import certain_interrupts
from pdisco_jax.runtime.progress import log_to_stderr

_NAMES = "train evaluate score predict similar edit report convert export download sweep benchmark"
COMMANDS = {name: importlib.import_module(f"{__name__}.{name}") for name in _NAMES.split()}
_OUT_OF_MEMORY = (
    "A device ran out of memory. Close other programs that use it. To train, also lower data.image_size or "
    "train.group_size, or use more devices."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    log_to_stderr()
    if argv is None:
        # The process is ours. Collecting among JAX's imports and at exit would take half a second.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    for library in ("gcsfs", "absl"):  # gcsfs and orbax log a traceback for each error that they raise
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        with certain_interrupts():
            args = _parse(argv)
            COMMANDS[args.command].run(args)
            if "distributed" in args:
                from pdisco_jax.runtime import hosts

                hosts.leave()
    except Exception as error:
        if not (line := _explained(error)):
            raise
        print(f"error: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _explained(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.errno and error.strerror:
        place = f": {error.filename}" * bool(error.filename)
        return f"{error.strerror}{place}. {WRITE_FAULTS.get(error.errno, '')}".strip()
    if isinstance(error, UserError | OSError):  # grain appends a stack to what its threads raise
        return str(error).splitlines()[0]
    if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
        return _OUT_OF_MEMORY
    if type(error).__module__.startswith("gcsfs."):  # which is slow to import
        return f"Cloud Storage refused a request ({str(error).splitlines()[0]}). Check your access to it."
    return None


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="pdisco", description="Part discovery from class labels alone.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = command.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
    overrides, rest = options.take_overrides(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(rest)
    if overrides and "config" not in args:
        parser.error(f"{args.command} takes no --config.{next(iter(overrides))}")
    args.overrides = overrides
    return args

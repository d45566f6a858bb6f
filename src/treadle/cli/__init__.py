"""The `treadle` command."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from treadle.cli import commands
from treadle.cli.demo import demo
from treadle.cli.info import info
from treadle.ir.scope import here

_INPUTS = "an .npy file or a number for each argument, or .npz files of them"
_FIXING = "fix a named dimension of an ONNX model"
_NEGATIVE_NUMBER = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


class _CommandParser(_Parser):
    """Options may stand between the inputs, and a negative number is an input however it is spelled."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = _NEGATIVE_NUMBER

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse fills `inputs` only once, and leaves over whatever follows the next option. Its own cure,
        # `parse_intermixed_args`, does not work with subcommands, and loses a leading "--".
        namespace, rest = super().parse_known_args(args, namespace)
        if "inputs" not in namespace:
            return namespace, rest
        end = rest.index("--") if "--" in rest else len(rest)
        unknown = [word for word in rest[:end] if word.startswith("-") and not _NEGATIVE_NUMBER.match(word)]
        namespace.inputs = [*namespace.inputs, *rest[:end], *rest[end + 1 :]]
        return namespace, unknown


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. An error is one line on standard error."""
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("command")(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, and Python must not try again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"treadle: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = " ".join(str(error).split()) or type(error).__name__
    # A message ends with the user's line, which here would be in the script that started the command.
    return message.removesuffix(here()[1:])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="treadle", description="Run the demo, or inspect, run, profile and export dumps and ONNX models."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)

    def command(function: Callable[..., None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        subparser.set_defaults(command=function)
        return subparser

    train = command(demo)
    train.add_argument("--text", type=Path, metavar="FILE", help="the text to learn (Python's manual)")
    train.add_argument("--encoding", help="of the file; otherwise it is detected")
    train.add_argument("--steps", type=int, default=1000, metavar="N", help="how many training steps (1000)")
    train.add_argument("--sample", type=int, default=400, metavar="N", help="how many characters to write (400)")
    train.add_argument("--seed", type=int, default=0, metavar="N")
    train.add_argument("--device", choices=("cpu", "gpu"), default="cpu")

    inspect, run = command(commands.inspect), command(commands.run)
    profile, export = command(commands.profile), command(commands.export)
    for subparser in (inspect, run, profile, export):
        subparser.add_argument("dump", help="a file that dump wrote, or an .onnx model")
    for subparser, purpose in (inspect, _FIXING), (profile, "for the ones"), (export, _FIXING):
        subparser.add_argument("--size", dest="sizes", action="append", default=[], metavar="NAME=N", help=purpose)
    command(info)

    view = inspect.add_mutually_exclusive_group()
    view.add_argument("--graph", dest="view", action="store_const", const="graph", help="print the graph instead")
    view.add_argument("--dot", dest="view", action="store_const", const="dot", help="print it for Graphviz instead")
    view.add_argument("--explain", dest="view", action="store_const", const="explain", help="list the kernels instead")

    run.add_argument("inputs", nargs="*", help=_INPUTS)
    run.add_argument("-o", "--output", help="an .npy, .npz or .safetensors file; otherwise the results are printed")

    profile.add_argument("inputs", nargs="*", help=f"{_INPUTS}; otherwise they are ones")
    profile.add_argument("--repeat", type=int, default=10, metavar="N", help="how many calls to time (10)")
    profile.add_argument("-o", "--output", help="a JSON file, which Perfetto opens")

    export.add_argument("output", help="an .onnx file, or a directory for an object file, a header and the weights")
    export.add_argument(
        "--format", dest="kind", choices=("native", "onnx"), help="by default, as the output's name says"
    )
    export.add_argument("--name", help="of the native files and functions (model)")
    export.add_argument("--target", help="of the native code, if it is not this machine")
    return parser

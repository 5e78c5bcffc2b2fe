"""The `dryfit` command."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import TextIO

from dryfit import _core, outputs
from dryfit.errors import Fault, UsageError
from dryfit.explaining import command as explain_command
from dryfit.rehearsal import launch
from dryfit.scanning import command as scan_command

RUN_EPILOG = """\
examples:
  dryfit run --gpu a100-40gb train.py --batch-size 64
  dryfit run --gpu t4 --all --json report.json -- python -m project.train

exit status: 0 fits, 3 does not fit, 4 no verdict, 2 wrong usage or set-up, 1 a fault in dryfit"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dryfit", description="Learn whether a PyTorch training run fits in GPU memory, before it runs."
    )
    parser.add_argument("--version", action="version", version=f"dryfit {_core.VERSION}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    run = verbs.add_parser(
        "run",
        help="rehearse a script on a virtual GPU",
        usage="dryfit run --gpu NAME [options] SCRIPT [ARGS]\n"
        "       dryfit run --gpu NAME [options] -- COMMAND [ARGS]",
        description="Run an unmodified script on a virtual GPU, and say whether it fits. After the first "
        "steps it reads on through the script's DataLoader, and runs only the batches that are bigger.",
        epilog=RUN_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    run.add_argument("--gpu", required=True, metavar="NAME", help="the card; `dryfit gpus` lists them")
    run.add_argument("--gpus", type=int, default=1, metavar="N", help="how many of that card (default: 1)")
    run.add_argument("--memory", metavar="SIZE", help="another capacity for the card, like 24GiB")
    length = run.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, metavar="N", help="run just the first N optimizer steps")
    length.add_argument("--all", action="store_true", help="run the whole script, skipping nothing")
    length.add_argument(
        "--time-limit", type=float, metavar="SECONDS", help="how long look-ahead may read data (default: 300)"
    )
    run.add_argument(
        "--strict", action="store_true", help="say 'fits' only if all ran, and no size was invented"
    )
    outputs.add_flags(run)
    run.add_argument("--unprotected", action="store_true", help="let the script really change your files")
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(act=_run)

    scan_command.add_parser(verbs).set_defaults(act=_scan)
    explain_command.add_parser(verbs).set_defaults(act=_explain)

    gpus = verbs.add_parser("gpus", help="list the cards", description="List the cards that dryfit knows.")
    gpus.add_argument("--sources", action="store_true", help="show where each figure comes from")
    gpus.set_defaults(act=_gpus)
    return parser


def _gpus(options: argparse.Namespace) -> int:
    _write(sys.stdout, _core.list_cards(options.sources))
    return 0


def _scan(options: argparse.Namespace) -> int:
    _write(sys.stdout, scan_command.run(options, _takes_colour(sys.stdout), _say))
    return 0


def _explain(options: argparse.Namespace) -> int:
    outcome = explain_command.run(options, _say)
    _write(sys.stdout, outputs.text(options, outcome, _takes_colour(sys.stdout)))
    outputs.write(options, outcome)
    return 0


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    outputs.check(options, command)
    # A CI job that is cancelled should clear up and report as Ctrl-C does. A background job starts with
    # SIGINT ignored, but the script won't ignore it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    outcome = launch.run(
        command,
        gpu=options.gpu,
        gpus=options.gpus,
        memory=options.memory,
        steps=options.steps,
        all=options.all,
        time_limit=options.time_limit,
        strict=options.strict,
        unprotected=options.unprotected,
        progress=_Progress(),
    )
    _write(sys.stdout, "\n" + outputs.text(options, outcome, _takes_colour(sys.stdout)))
    outputs.write(options, outcome)
    return outcome.exit_status


def _takes_colour(stream: TextIO) -> bool:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream.isatty() and not is_plain and stream.encoding.lower().startswith("utf")


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # A reader that has gone, like `head`, must not cost the exit status or the JSON file.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _say(message: str) -> None:
    _write(sys.stderr, f"dryfit: {_core.printable(message.encode(errors='backslashreplace').decode())}\n")


class _Progress(launch.Progress):
    """On a terminal the status is redrawn in place. Elsewhere only the messages appear."""

    def __init__(self) -> None:
        self._is_drawn = False

    def say(self, message: str) -> None:
        if not self._is_drawn:
            _say(message)

    def show(self, status: str) -> None:
        if (status or self._is_drawn) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            line = f"dryfit: {status}"[: shutil.get_terminal_size().columns - 1] if status else ""
            _write(sys.stderr, f"\r{line}\x1b[K\r")
            self._is_drawn = bool(status)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.act(options))
    except UsageError as error:
        _say(str(error))
        return 2
    except Fault as error:
        _say(f"this is a fault in dryfit; please report it: {error}")
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 4

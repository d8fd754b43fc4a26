"""The `permlm` command: its parser, and how a mistake or a signal ends it."""

import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from cyclopts import App, CycloptsError, Group, Parameter

import permlm
from permlm.cli import correct, fill, judge, study, train, use
from permlm.cli.help import grouped_help, pretrain_help
from permlm.cli.serve import serve
from permlm.errors import PermlmError, SettingsError
from permlm.messages import ON_COMMAND_LINE, printable

_USER_ERROR = 2
_CLOSED_PIPE = 141  # as if SIGPIPE had ended it
_LISTINGS = [*use.COMMANDS, *fill.COMMANDS, *judge.COMMANDS, *correct.COMMANDS]
_COMMANDS = [*train.COMMANDS, *_LISTINGS, *study.COMMANDS, serve]
_GROUPS = {
    "Use a model": "fill score correct pairs generate embed serve",
    "Train a model": "pretrain finetune predict evaluate prepare export",
    "Learn the method": "demo explain compare",
}


def build_app() -> App:
    app = App(
        name="permlm",
        help="XLNet for today's PyTorch: pretrain, fine-tune and use permutation language models.",
        version=permlm.__version__,
        help_format="plaintext",
        help_formatter=grouped_help,
        # `--valid held-out/*.txt` must take all that the shell makes of it, or the rest would be trained on.
        default_parameter=Parameter(
            consume_multiple=1, negative_iterable=(), negative_none=(), json_list=False, json_dict=False
        ),
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    commands = {command.__name__: command for command in _COMMANDS}
    for number, (title, names) in enumerate(_GROUPS.items()):
        group = Group(title, sort_key=number)
        for position, name in enumerate(names.split()):
            app.command(commands[name], group=group, sort_key=position)
    app["pretrain"].help_formatter = pretrain_help
    app.register_install_completion_command(add_to_startup=False)
    last = Group("Other", sort_key=len(_GROUPS))
    for name in ("--help", "--version", "--install-completion"):
        app[name].group = last
    return app


def _refuse_fractions(app: App, arguments: Sequence[str]) -> None:
    """cyclopts would round `--steps 2.5` to 2 without a word."""
    _, apps, rest = app.parse_commands(list(arguments))
    if apps[-1].default_command not in _COMMANDS:
        return
    for name, value in pairwise(part for token in rest for part in token.split("=", 1)):
        if re.fullmatch(r"-?\d*\.\d+(e-\d+)?|-?\d+e-\d+|inf|nan", value) and not float(value).is_integer():
            flags = apps[-1].assemble_argument_collection()
            is_whole = any(name in flag.names and flag.hint in (int, int | None) for flag in flags)
            SettingsError.require(not is_whole, f"{name} must be a whole number, not {value}")


def run(arguments: Sequence[str]) -> int:
    """Run one command, and give its exit status."""
    app, outside, status = build_app(), ON_COMMAND_LINE.set(True), 0
    try:
        _refuse_fractions(app, arguments)
        status = app(list(arguments), exit_on_error=False, print_error=False) or 0
        sys.stdout.flush()
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "signal_number", 2)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough of a listing; any other work is unfinished
        command = app.parse_commands(list(arguments))[1][-1].default_command
        return _CLOSED_PIPE if command in _COMMANDS and command not in _LISTINGS else status
    except (PermlmError, CycloptsError, OSError) as error:
        with suppress(OSError):
            print(f"permlm: error: {printable(str(error))}", file=sys.stderr)
        return _USER_ERROR
    finally:
        ON_COMMAND_LINE.reset(outside)
    return status


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Files and pipes get UTF-8 whatever the locale; a terminal gets escapes for what it cannot show.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
            stream.reconfigure(line_buffering=True)  # a program may wait for one answer before it asks again
    if sys.argv[1:2] in ([command.__name__] for command in _LISTINGS):
        # Importing torch makes a million lasting objects. Searching them for garbage delays an answer by half a second.
        gc.set_threshold(200_000)
    status = run(sys.argv[1:])
    if not {"triton", "onnx"} & sys.modules.keys():  # these two would list every object that is left as a leak
        gc.freeze()  # which skips the slow search for garbage at exit
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)

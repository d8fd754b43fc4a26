"""The `permlm` command: its parser, and how a mistake or a signal ends it."""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

import permlm
from permlm.cli import train, use
from permlm.console import printable
from permlm.errors import PermlmError

_USER_ERROR = 2


def build_app() -> App:
    app = App(
        name="permlm",
        help="XLNet for today's PyTorch: pretrain, fine-tune and use permutation language models.",
        version=permlm.__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative_iterable=(), negative_none=(), json_list=False, json_dict=False),
        suppress_keyboard_interrupt=False,
        result_action="return_none",
    )
    for position, command in enumerate([*train.COMMANDS, *use.COMMANDS]):
        app.command(command, sort_key=position)
    app.register_install_completion_command(add_to_startup=False)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command, and give its exit status."""
    try:
        build_app()(list(arguments), exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (PermlmError, CycloptsError) as error:
        print(f"permlm: error: {printable(str(error))}", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "signal_number", 2)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Files and pipes get UTF-8 whatever the locale; a terminal gets escapes for what it cannot show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))

"""`splash-tune`."""

from __future__ import annotations

import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tuner.cli import arguments
from tuner.support.errors import NothingFits, TunerError

_KEYWORDS = re.compile(
    r"(?<![\w/.'-])(hbm_budget|trial_timeout|model_config|(?:q|kv)_heads|head_dim(?:_v)?|kv_seq|soft_cap"
    r"|(?:batch|head|seq)_shards|seq_strategy)\b(?! in |[./-]\w)"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if nothing fits or a check fails, 2 for any other error, and 130 if interrupted."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = arguments.parse(sys.argv[1:] if argv is None else argv)
        if options.command == "check":
            from tuner.cli import check

            return check.run(options)
        from tuner.cli import commands  # Imports JAX, which --help need not wait for.

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            getattr(commands, options.command)(options)
    except (TunerError, OSError) as error:
        message = _KEYWORDS.sub(lambda name: "--" + name[0].replace("_", "-"), str(error))
        _say(message)
        return 1 if isinstance(error, NothingFits) else 2
    except KeyboardInterrupt:
        print("splash-tune: interrupted. A search resumes when it is run again.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")


def _say(message: str) -> None:
    from splash_attn.support.text import one_line  # Imports JAX.

    print(f"splash-tune: {one_line(message, 600)}", file=sys.stderr)

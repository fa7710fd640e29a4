"""Errors that the command line shows as one line."""


class TunerError(Exception):
    """The search cannot go on, and the message says what to change."""


class ReplayError(TunerError):
    """The replay does not understand a listing, or its result fails a check."""


class HloError(TunerError):
    """The compiler prints its programs in a form that the tuner does not know."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the compiled HLO cannot be read ({reason}); upgrade splash-attn, or use an older JAX."
        )


class NothingFits(TunerError):
    """No configuration that ran stays within the HBM budget."""

    def __init__(self, message: str, smallest_hbm_bytes: int) -> None:
        super().__init__(message)
        self.smallest_hbm_bytes = smallest_hbm_bytes

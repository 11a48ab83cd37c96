"""The exception that users see, and the one way in which other exceptions become it."""

from collections.abc import Iterator
from contextlib import contextmanager

_CAUSE_LINES = 6
_CAUSE_CHARACTERS = 900


class EtprofError(Exception):
    """A failure that a user can cause. The message names the stage, the cause and the next thing to try."""

    def __init__(self, stage: str, cause: str, advice: str = "") -> None:
        super().__init__(stage, cause, advice)
        self.stage, self.cause, self.advice = stage, cause, advice

    def __str__(self) -> str:
        return f"{self.stage} failed: {self.cause}" + (
            f"\nTry: {self.advice}" if self.advice else ""
        )


def cause_of(error: BaseException) -> str:
    """The start of an exception's message, followed by its root cause: the toolchain's can run to pages."""
    if isinstance(error, EtprofError):
        return error.cause
    lines = [line for line in str(error).splitlines() if line.strip()][:_CAUSE_LINES]
    text = f"{type(error).__name__}: " + "\n".join(lines)[:_CAUSE_CHARACTERS]
    return f"{text}\n{cause_of(error.__cause__)}" if error.__cause__ else text


@contextmanager
def stage(name: str, advice: str) -> Iterator[None]:
    """Turn whatever the block raises into an `EtprofError`. Vela leaves by `SystemExit`, so that counts too."""
    try:
        yield
    except EtprofError:
        raise
    except (Exception, SystemExit) as error:
        raise EtprofError(name, cause_of(error), advice) from error

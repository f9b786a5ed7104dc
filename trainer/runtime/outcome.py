"""How a run ends, and the exit status for each way."""

from dataclasses import dataclass

DONE = 0
CRASHED = 1
WRONG_INPUT = 2
NEEDS_ATTENTION = 3  # running it again would not help: it diverged, or cannot save
RUN_AGAIN = 75


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str
    deliberate: bool = False  # somebody stopped it, so a scheduler should not start it again


class CannotConnect(Exception):
    """The ranks did not all find each other. Another try may work, so the exit status is that of a crash."""

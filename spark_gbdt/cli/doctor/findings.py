"""The result of one of the doctor's checks."""

from typing import NamedTuple

_SUBJECT_WIDTH = 12


class Finding(NamedTuple):
    """`advice` says what to install or change, and is empty if nothing is needed."""

    subject: str
    found: str
    advice: str = ""
    is_optional: bool = False  # whether fits work well enough without following the advice
    is_from_log: bool = False  # whether the advice is a warning that a fit has logged

    @property
    def is_fault(self) -> bool:
        return bool(self.advice) and not self.is_optional

    def __str__(self) -> str:
        advice = f"\n{'(optional)' * self.is_optional:<{_SUBJECT_WIDTH}}-> {self.advice}" if self.advice else ""
        return f"{self.subject:<{_SUBJECT_WIDTH}}{self.found}{advice}"

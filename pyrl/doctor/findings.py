"""The outcome of one check."""

import textwrap
from dataclasses import dataclass
from typing import Literal

# A note is something optional that is absent. With a warning pyrl runs, but worse; with a fault it does not.
Status = Literal["ok", "note", "warning", "fault"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str = ""

    def text(self, width: int) -> str:
        heading = f"{self.status.upper() if self.status == 'fault' else self.status:<9}{self.check:<15} "
        indent = " " * len(heading)
        # Paths and commands stay whole, so that they can be copied.
        wrapper = textwrap.TextWrapper(
            max(width, 60), heading, indent, break_long_words=False, break_on_hyphens=False
        )
        lines = wrapper.wrap(self.detail)
        wrapper.initial_indent = indent
        return "\n".join([*lines, *wrapper.wrap(self.remedy and f"Remedy: {self.remedy}")])

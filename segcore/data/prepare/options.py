"""The options that control how a source is read and split."""

import re
from dataclasses import dataclass

from segcore.errors import UserError

UNLABELED_CHOICES = ("skip", "background")


class PrepareOptionError(UserError):
    """The message advises an option that only ``segcore prepare`` has, such as ``--masks`` or ``--resplit``.

    Commands that prepare raw data implicitly catch it and append the ``segcore prepare`` command to run. Advice to
    pass ``--classes`` is a plain ``UserError``, because those commands accept a class table too.
    """


@dataclass(frozen=True)
class PrepareOptions:
    """The validated keyword arguments of ``segcore.prepare``, which documents them.

    ``drop_alpha`` is internal. It discards the alpha channel even if that holds a measurement, for a model that
    takes three bands.
    """

    classes: str | None = None
    resize: tuple[int, int] | None = None
    images: str | None = None
    masks: str | None = None
    unlabelled: str | None = None
    val_share: float | None = None
    group_by: str | None = None
    resplit: bool = False
    drop_alpha: bool = False

    def __post_init__(self) -> None:
        if self.unlabelled not in (None, *UNLABELED_CHOICES):
            raise PrepareOptionError(f"--unlabelled must be {' or '.join(UNLABELED_CHOICES)}, not {self.unlabelled}.")
        if self.val_share is not None and not 0 < self.val_share < 1:
            raise PrepareOptionError(
                f"--val-share must be a fraction between 0 and 1, such as 0.2, not {self.val_share:g}."
            )
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise PrepareOptionError(
                f"--group-by must be folder, file or a regular expression, not {self.group_by!r}: {error}."
            ) from error

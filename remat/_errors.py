"""The exceptions and warnings that remat raises."""

from __future__ import annotations

from typing import Any


class BudgetError(ValueError):
    """No plan fits the budget. `minimum_bytes` is a budget that one was measured to fit.

    Where nothing could be measured, as when no plan fits the device itself, `minimum_is_estimate` is true.
    """

    def __init__(self, message: str, minimum_bytes: int, minimum_is_estimate: bool = False) -> None:
        super().__init__(message)
        self.minimum_bytes, self.minimum_is_estimate = minimum_bytes, minimum_is_estimate

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.minimum_bytes, self.minimum_is_estimate)


class RematWarning(UserWarning):
    """The result is right, but it may not save or guarantee what was asked for."""

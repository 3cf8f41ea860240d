"""The library's own errors."""


class BudgetError(RuntimeError):
    """The step cannot go on within the budget.

    `needed_bytes` is what the limit named in the message would have to be to get past this point.
    """

    def __init__(self, message: str, needed_bytes: int | None = None) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes

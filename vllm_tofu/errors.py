"""The errors whose causes a user can fix."""

from http import HTTPStatus


class TofuError(ValueError):
    """Bad input or an unsupported set-up. The message names the cause in one line."""


class Refusal(TofuError):
    """One request cannot be served. `field` is the part of it that is at fault, if one is."""

    def __init__(
        self, message: str, status: int = HTTPStatus.BAD_REQUEST, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.field = HTTPStatus(status), field

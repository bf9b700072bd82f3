"""The device memory that fusion needs, and the longest series that fits it."""

from dataclasses import dataclass

HOST_LIMIT = 2**18
"""Tokens of one series, where the operator has set no limit and memory sets none."""
DEVICE_SHARE = 0.02
"""Of a GPU's memory, for series that are longer than the largest image or clip."""


@dataclass(frozen=True)
class Workspace:
    row_bytes: int
    key_bytes: int
    """Of the columns that are compared. Under a profile they are float32 copies."""
    sum_bytes: int
    """Of those columns in float32."""
    step_tokens: int

    @property
    def bytes_per_token(self) -> int:
        # The rows, their concatenation and the means; the keys and the kernel's copy of them;
        # its running sums, its two panels and its sample of neighbours.
        return 3 * self.row_bytes + 2 * self.key_bytes + self.sum_bytes + 4096

    def bytes_for(self, series_tokens: int) -> int:
        """One such series, and a step of small ones that passes it."""
        return (series_tokens + self.step_tokens) * self.bytes_per_token

    def longest_series(self, device_bytes: int, largest_item: int) -> int:
        affordable = int(DEVICE_SHARE * device_bytes) // self.bytes_per_token - self.step_tokens
        return max(min(affordable, HOST_LIMIT), largest_item)

"""How much each checkpoint counts in the average that `follow` keeps."""

from typing import NamedTuple

from ema_jax._files.step_names import StepNumber
from ema_jax._power import power_of_width

SIGMA_REL = 0.15  # The default. docs/benchmarks.md shows how it was chosen.


class Weighting(NamedTuple):
    """One of the two is set."""

    sigma_rel: float | None = None
    decay: float | None = None

    def checked(self) -> "Weighting":
        if self.sigma_rel is not None:
            power_of_width(self.sigma_rel)
        elif self.decay is None or not 0 < self.decay <= 1:
            raise ValueError(f"--decay must be above 0 and at most 1, but is {self.decay}.")
        return self

    def __str__(self) -> str:
        return f"--sigma-rel {self.sigma_rel}" if self.decay is None else f"--decay {self.decay}"

    def share_of_last(self, steps: list[StepNumber], share_before: float) -> float:
        """The share that the last of these checkpoints gets. The one before had `share_before`.

        Under a power, a checkpoint stands for the steps since the one before it, so uneven steps
        do not move the average. The first stands for as many steps as the second.
        """
        if len(steps) == 1:
            return 1.0
        before, step = steps[-2:]
        if self.sigma_rel is None:
            return 1 / (1 + (self.decay or 1) ** (step - before) / share_before)
        if step <= 0:
            return 1.0
        power = power_of_width(self.sigma_rel)
        start = 2 * steps[0] - steps[1]
        return (1 - (max(before, 0) / step) ** power) / (1 - (max(start, 0) / step) ** power)

"""The power of the step that gives an average its width, for both sides of the package."""

import math


def power_of_width(sigma_rel: float) -> float:
    """`g + 1`, for the largest root of `sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3))`."""
    if not 0 < sigma_rel <= math.sqrt((5 * math.sqrt(5) - 11) / 2):
        raise ValueError(
            f"No power average has a `sigma_rel` of {sigma_rel}: it must be above 0, and below "
            "0.3003. Usual values are 0.05 to 0.2."
        )
    # With y = g + 7/3 the cubic is y^3 - 3 a y + b = 0, whose roots are real: Viete's formula.
    a = (sigma_rel**-2 + 1 / 3) / 3
    b = 4 / 3 * sigma_rel**-2 + 2 / 27
    angle = math.acos(max(-b / (2 * a**1.5), -1))
    return 2 * math.sqrt(a) * math.cos(angle / 3) - 4 / 3

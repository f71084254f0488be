"""The one sequence of checks between a plan and its sums."""

import numpy as np

from ema_jax._files.checks.output import check_output
from ema_jax._files.checks.products import check_products
from ema_jax._files.checks.side_files import check_side_files
from ema_jax._files.plan import Plan
from ema_jax._text import warn


def check(plan: Plan) -> Plan:
    if plan.models:
        check_side_files(plan)
        check_products(plan)
        home = plan.models[-1].home
        if (np.asarray(plan.terms.rows) < 0).any() and home and not home.stored.format.has_names:
            warn(
                f"{plan.models[-1].path} does not name its arrays, so all of them are averaged. If "
                "it holds Adam's moments or variances, negative weights may push those below zero."
            )
    if plan.output is not None:
        check_output(plan, plan.output)
    return plan

"""The one sequence of checks between a recipe and its sums. Each refuses, or warns of a doubt."""

from ema_jax._files.checks.models import check_alike, doubts_about
from ema_jax._files.checks.output import check_output
from ema_jax._files.checks.products import check_products
from ema_jax._files.checks.side_files import compare_side_files
from ema_jax._files.recipe import Recipe
from ema_jax._text import warn


def check(recipe: Recipe) -> Recipe:
    if recipe.models:
        compare_side_files(recipe)  # First, since other settings explain other leaves.
        check_alike(recipe)
        check_products(recipe)
        for doubt in dict.fromkeys(doubts_about(recipe)):
            warn(doubt)
    if recipe.output is not None:
        check_output(recipe, recipe.output)
    return recipe

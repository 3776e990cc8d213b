"""From `convert`'s options to one record of settings."""

from collections.abc import Iterable
from dataclasses import replace

from roleq_cli.conversion.recipes import RECIPES, Effort, Recipe, RecipeName, Stage, Target
from roleq_cli.errors import RoleqError
from roleq_cli.ternary.roles import AxisRule


def chosen_recipe(
    recipe: Recipe | RecipeName | str,
    effort: Effort | str,
    axis: AxisRule | str | None,
    skip: Iterable[Stage | str],
    target: Target | str | None,
) -> tuple[Recipe, str]:
    """With its title for the model's card. An option that is None leaves the recipe's own setting."""
    title = "custom"
    if not isinstance(recipe, Recipe):
        title = f"{RecipeName.parse(recipe)}, {Effort.parse(effort)}"
        recipe = RECIPES[RecipeName.parse(recipe), Effort.parse(effort)]
    recipe = replace(
        recipe,
        axis=AxisRule.parse_or_none(axis) or recipe.axis,
        target=Target.parse_or_none(target) or recipe.target,
        skipped=recipe.skipped | frozenset(map(Stage.parse, [skip] if isinstance(skip, str) else skip)),
    )
    if recipe.target is Target.GGUF and recipe.axis is AxisRule.COLUMN:
        raise RoleqError("--axis column cannot go with --target gguf, since llama.cpp has no column scales.")
    return recipe, title

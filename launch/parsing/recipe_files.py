"""Finding a YAML file of settings: the user's own, or a recipe that comes with the package."""

from pathlib import Path

from dali_pipe.base.errors import InputError

RECIPES = {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}


def is_settings_file(word: str) -> bool:
    """Of `train`'s first argument, which may also be a flag or a run."""
    return not word.startswith("-") and (word.removesuffix(".yaml") in RECIPES or Path(word).is_file())


def find_yaml(name: str) -> Path:
    # A folder of that name is more likely the recipe's own run.
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    if recipe := RECIPES.get(name.removesuffix(".yaml")):
        return recipe
    raise InputError(
        f"{name}: is not a YAML file or a recipe. Data and models follow their flags. Recipes: {', '.join(RECIPES)}."
    )

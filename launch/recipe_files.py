"""Finding a YAML file of settings: the user's own, or a recipe that comes with the package."""

from pathlib import Path

from dali_pipe.errors import InputError

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def find_yaml(name: str) -> Path:
    # A folder of that name is more likely the recipe's own run.
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    if recipe := RECIPES.get(name.removesuffix(".yaml")):
        return recipe
    raise InputError(
        f"{name}: is not a YAML file or a recipe. Data and models follow their flags. Recipes: {', '.join(RECIPES)}."
    )

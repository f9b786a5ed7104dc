"""Transformers can run code that comes with a model. daliclip never lets it."""

from typing import Any

from dali_pipe.base.errors import InputError
from trainer.models.spec import flattened
from trainer.runtime.extras import import_extra


def without_foreign_code() -> Any:
    """The library. It would ask at the terminal, also where open_clip or PEFT calls it for us."""
    transformers = import_extra("transformers", "transformers")
    import_extra("transformers.dynamic_module_utils", "transformers").TIME_OUT_REMOTE_CODE = 0
    return transformers


def check_config(config: dict[str, Any], model: str) -> None:
    """open_clip hands parts of a model's configuration on to Transformers."""
    values = flattened(config)
    if any(keys[-1] == "trust_remote_code" and value for keys, value in values.items()):
        raise InputError(f"{model}: asks to run code of its own, which is never done. Remove its trust_remote_code.")
    if any(keys[-1] in ("hf_model_name", "hf_tokenizer_name") and value for keys, value in values.items()):
        without_foreign_code()

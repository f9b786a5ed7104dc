"""Names of users' own code, as py:package.module.name. Only `load` imports anything."""

import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from dali_pipe.base.errors import InputError

PREFIX = "py:"


class OwnCode(str):
    """From Python, the name also carries the object that it was made from."""

    given: Any = None

    @classmethod
    def of(cls, given: Any) -> "OwnCode":
        """A model goes by its class. Any other object has arguments that a name cannot carry, and is marked."""
        is_plain = inspect.isclass(given) or inspect.isroutine(given) and not inspect.ismethod(given)
        named = given if is_plain else type(given)
        name = named.__qualname__ if is_plain or hasattr(given, "encode_image") else f"<{named.__qualname__}>"
        module, script = named.__module__, sys.modules["__main__"]
        if module == "__main__" and hasattr(script, "__file__"):
            module = script.__spec__.name if script.__spec__ else Path(str(script.__file__)).stem
        code = cls(f"{PREFIX}{module}.{name}")
        code.given = given
        return code

    def __deepcopy__(self, memo: dict) -> "OwnCode":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnCode, (str(self),)  # another process gets the name alone

    @property
    def can_be_imported(self) -> bool:
        """False for a lambda, a marked object, and what was defined inside a function."""
        return "<" not in self

    def load(self) -> Any:
        """An error inside the user's module keeps its traceback."""
        if self.given is not None:
            return self.given
        parts = self.removeprefix(PREFIX).replace(":", ".").split(".")
        if not self.can_be_imported:
            raise InputError(f"{self}: cannot be imported. Define it at the top level of a module.")
        if len(parts) < 2 or not all(parts) or "/" in self:
            raise InputError(f"{self}: expected py:MODULE.NAME, as in py:my_models.Net for Net in my_models.py")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that no file there hides a library
        importlib.invalidate_caches()
        if parts[0] not in sys.modules and not importlib.util.find_spec(parts[0]):
            raise InputError(f"{self}: there is no module {parts[0]} in the working directory or on PYTHONPATH")
        target = importlib.import_module(parts[0])
        for count, part in enumerate(parts[1:], 2):
            name = ".".join(parts[:count])
            if hasattr(target, "__path__") and importlib.util.find_spec(name) and count < len(parts):
                target = importlib.import_module(name)
            elif hasattr(target, part):
                target = getattr(target, part)
            else:
                raise InputError(f"{self}: {getattr(target, '__file__', None) or parts[count - 2]} has no {part}")
        return target

    def make(self, kind: Any) -> Any:
        """Call a class or function that was promised to take no arguments."""
        if not accepts(kind):
            raise InputError(f"{self}: must be callable with no arguments. Name a function that builds it.")
        return kind()


def accepts(function: Any, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # native code has no signature
        pass
    return True


def untrusted(name: str) -> InputError:
    return InputError(
        f"this run was trained with {name}, and using it means importing that code. If you trust it, add --trust-code "
        "(from Python, trust_code=True)."
    )

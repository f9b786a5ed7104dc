"""The settings of a pass over a set outside training. Imports no torch."""

from dataclasses import dataclass

from trainer.settings.config import DeviceSettings, ModelSettings, SourceSettings
from trainer.settings.setting import POSITIVE, REQUIRED, setting


@dataclass(frozen=True, kw_only=True)
class PassSettings(ModelSettings, SourceSettings, DeviceSettings):
    """The pass"""

    data: tuple[str, ...] = setting(REQUIRED, "files, folders, globs, brace patterns or URLs")
    batch_size: int = setting(64, "samples on one device at a time", POSITIVE)
    ema: bool = setting(True, "use a run's averaged weights, if it has them")
    hang_timeout: float = setting(900.0, "seconds without progress after which the job ends", POSITIVE)

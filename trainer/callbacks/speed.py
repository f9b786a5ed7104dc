"""The name under which programs know the measuring of speed."""

from trainer.peak_flops import peak_tflops
from trainer.run import Callback

__all__ = ["SpeedCallBack", "peak_tflops"]


class SpeedCallBack(Callback):
    """Adds nothing: the loop measures speed in every run, and `on_log`'s record has the figures."""

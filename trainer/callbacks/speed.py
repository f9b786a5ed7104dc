"""The name under which programs know the measuring of speed."""

from trainer.engine.run import Callback


class SpeedCallBack(Callback):
    """Adds nothing: the loop measures speed in every run, and `on_log`'s record has the figures."""

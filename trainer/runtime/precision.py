"""Number formats. Weights and losses are float32 under all of them."""

import torch

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        if name == "auto" and device.type == "cuda":
            name = "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
        self.name = "fp32" if name == "auto" else name
        self.device = device

    def set_up_process(self) -> "Precision":
        """TF32 is a switch for the whole process, so a job sets it and `trainer.load` leaves it to its caller."""
        if self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.name != "fp32"
        return self

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _AUTOCAST.get(self.name), enabled=self.name in _AUTOCAST)

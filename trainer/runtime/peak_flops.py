"""The most arithmetic that a card can do, which MFU is measured against."""

import re

import torch

# Dense 16-bit TFLOP/s, by whole words of the device's name. The first entry that fits counts.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H800 NVL": None,  # not known
    "H800 PCIE": 756,
    "H800": 989,
    "A800 ACTIVE": None,  # the workstation card; not known
    "A800": 312,
    "A100": 312,
    "L40S": 362,
    "V100 PCIE": 112,
    "V100": 125,
}
# A MIG slice, or a virtual GPU such as "GRID A100-10C", bears the name of a card that it has only a share of.
_SHARE_OF_A_CARD = re.compile(r"\bMIG\b|\bGRID\b|-\d+[ABCQ]\b")


def peak_tflops(device: torch.device, precision: str) -> float | None:
    """None for a card that is not known: no MFU is better than a wrong one."""
    if device.type != "cuda" or precision not in ("bf16", "fp16"):
        return None
    return peak_of(torch.cuda.get_device_name(device))


def peak_of(card: str) -> float | None:
    name = card.upper()
    words = set() if _SHARE_OF_A_CARD.search(name) else set(re.findall(r"[A-Z0-9]+", name))
    return next((peak for card, peak in _PEAKS.items() if words.issuperset(card.split())), None)

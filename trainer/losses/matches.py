"""Which images and captions of a batch belong together. Every contrastive loss asks here."""

from typing import NamedTuple

import torch
from torch import Tensor


class Matches(NamedTuple):
    """An image matches a caption if one group has both. Either may be in several groups, and reach a batch twice.

    The ids are replaced by small numbers. Shapes never depend on the data, so nothing waits for the device.
    """

    links: Tensor  # [3, links]: an image, a group and a caption that one sample has together
    rows: Tensor  # each row's image
    columns: Tensor  # each column's caption

    @classmethod
    def of(cls, links: Tensor, row_images: Tensor, column_captions: Tensor) -> "Matches":
        known = links.sort().values
        rows, columns = torch.searchsorted(known[0], row_images), torch.searchsorted(known[2], column_captions)
        return cls(torch.searchsorted(known, links), rows, columns)


def match_mask(links: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[rows, columns], true for a match."""
    images, groups, captions = links
    has_image = (images[:, None] == rows).float()
    in_its_group = torch.zeros_like(has_image).index_add_(0, groups, has_image)[groups]
    return (has_image.new_zeros(len(images), len(rows)).index_add_(0, captions, in_its_group)[columns] > 0).T

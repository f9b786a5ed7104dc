"""AnyAttack's decoder (arXiv 2410.05346): from an embedding to an image of noise. Names are its checkpoints'."""

import torch.nn.functional as F
from torch import Tensor, nn

_HEADS, _SLOPE = 8, 0.2
UPSCALING = 16


class _LinearAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.keys, self.queries = nn.Conv2d(channels, channels // 4, 1), nn.Conv2d(channels, channels // 4, 1)
        self.values, self.reprojection = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.keys.out_channels < _HEADS:  # as published, the last block's heads get no key channel at all
            assert self.reprojection.bias is not None
            return x + self.reprojection.bias[:, None, None]
        keys, queries, values = (
            layer(x).flatten(2).unflatten(1, (_HEADS, -1)) for layer in (self.keys, self.queries, self.values)
        )
        attended = (values @ keys.softmax(-1).mT) @ queries.softmax(-2)
        return x + self.reprojection(attended.reshape(x.shape))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.attention = _LinearAttention(channels)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(F.leaky_relu(self.bn1(self.conv1(x)), _SLOPE)))
        return F.leaky_relu(x + self.attention(inner), _SLOPE)


class _Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(2 * channels, channels, 3, padding=1), nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.bn(self.conv(F.interpolate(x, scale_factor=2))), _SLOPE)


class NoiseDecoder(nn.Module):
    def __init__(self, embed_dim: int, image_size: int) -> None:
        super().__init__()
        self.side = image_size // UPSCALING
        self.fc = nn.Sequential(nn.Linear(embed_dim, 256 * self.side**2))
        later = (kind(channels) for channels in (128, 64, 32, 16) for kind in (_Upsample, _Residual))
        self.upsample_blocks = nn.Sequential(_Residual(256), *later)
        self.final_conv = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.final_conv(self.upsample_blocks(self.fc(embeddings).unflatten(1, (256, self.side, self.side))))

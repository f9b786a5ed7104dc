"""open_clip's CLAP models: HTSAT (also fused), Whisper and NaFlex."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import RotaryEmbeddingCat
from torch import Tensor

from dali_pipe.media.audio_features import log_mel
from dali_pipe.media.audio_transform import AudioTransform
from trainer.losses.classification import mix_with_mirror
from trainer.models.tower import MediaTower


def _look_up_rotations(rope: Any, rows: int, x: Tensor, places: Tensor) -> Tensor:
    """timm's own form reads each clip's size from the device, which these rotations do not depend on."""
    columns = places.shape[1] // rows
    return rope.get_embed((rows, columns)).to(x.dtype)[places[..., 0] * columns + places[..., 1]][:, None]


class AudioTower(MediaTower):
    compiles_whole = False  # its front end works on the host, and fusion's shapes depend on the clips

    def __init__(self, net: Any, transform: AudioTransform) -> None:
        super().__init__(net, {"audio"})
        self._transform = transform
        if self._kind == "naflexvit":
            vit = self.net.audio.encoder.vit
            rope, rows = vit.rope, -(-self.net.audio.cfg.mel_bins // self.net.audio.cfg.patch_freq)
            if type(rope) is RotaryEmbeddingCat and rope.grid_type == "index" and rope.ref_feat_shape is None:
                vit._generate_rope_naflex = functools.partial(_look_up_rotations, rope, rows)

    @property
    def _kind(self) -> str:
        return self.net.audio.cfg.model_type.lower()

    def native_input(self, media: dict[str, Tensor], shares: Tensor | None = None) -> dict[str, Tensor]:
        """What open_clip's `encode_audio` takes. `shares` mix a NaFlex model's log-mel."""
        if self._kind != "naflexvit":  # the fused encoder writes into `longer`, and a replay must not see that
            return media | {"longer": media["longer"].clone()}
        config, transform = self.net.audio.cfg, self._transform
        mel, filled = log_mel(transform, media["waveform"]), media["filled"]
        if shares is not None:
            mel, filled = mix_with_mirror(mel, shares), filled.maximum(filled.flip(0))
        frames = filled.clamp_min(transform.window_size)[:, None] // transform.hop_size + 1
        mel = F.pad(mel, (0, 0, 0, -mel.shape[1] % config.patch_time))
        silence = -100.0
        mel = mel.masked_fill((torch.arange(mel.shape[1], device=mel.device) >= frames)[..., None], silence)
        patches = mel.unflatten(2, (-1, config.patch_freq)).unflatten(1, (-1, config.patch_time)).permute(0, 3, 1, 4, 2)
        places = torch.cartesian_prod(*(torch.arange(count, device=mel.device) for count in patches.shape[1:3]))
        valid = places[:, 1] * config.patch_time < frames
        # timm gives out positions as if the filled patches came first, which with several frequency rows they do not.
        valid, order = valid.byte().sort(dim=1, descending=True, stable=True)
        return {
            "patches": patches.flatten(3).flatten(1, 2).take_along_dim(order[..., None], 1),
            "patch_coord": places[order] * valid[..., None],
            "patch_valid": valid.bool(),
        }

    def trunk(self, media: Any) -> Tensor:
        return self.net.encode_audio(self.native_input(media), normalize=False)

    def mixed(self, media: Any, shares: Tensor) -> Tensor:
        tower = self.net.audio
        if self._kind == "naflexvit":
            return self.net.encode_audio(self.native_input(media, shares), normalize=False)
        if self._kind != "htsat" or not self.net.training:  # HTSAT mixes its log-mel only while it trains
            mixed = {name: mix_with_mirror(media[name], shares) for name in ("waveform", "mel_fusion") if name in media}
            return self(media | mixed)
        features = tower.encoder(self.native_input(media), mixup_lambda=shares, device=shares.device)["embedding"]
        return tower.proj(F.normalize(features, dim=-1) if tower.pre_norm else features)

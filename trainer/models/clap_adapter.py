"""open_clip's CLAP models: HTSAT (also fused), Whisper and NaFlex."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.audio_features import log_mel
from dali_pipe.audio_transform import AudioTransform
from trainer.models.encoder import mix_with_mirror
from trainer.models.open_clip_adapter import OpenClipAdapter


class ClapAdapter(OpenClipAdapter):
    @property
    def _kind(self) -> str:
        return self.net.audio.cfg.model_type.lower()

    def native_input(self, media: dict[str, Tensor], shares: Tensor | None = None) -> dict[str, Tensor]:
        """What open_clip's `encode_audio` takes. `shares` mix a NaFlex model's log-mel."""
        if self._kind != "naflexvit":  # the fused encoder writes into `longer`, and a replay must not see that
            return media | {"longer": media["longer"].clone()}
        config, transform = self.net.audio.cfg, AudioTransform(**self.spec.preprocess)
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
        return {
            "patches": patches.flatten(3).flatten(1, 2),
            "patch_coord": places * valid[..., None],
            "patch_valid": valid,
        }

    def encode_media(self, media: Any) -> Tensor:
        return self.net.encode_audio(self.native_input(media), normalize=False)

    def encode_mixed(self, media: Any, shares: Tensor) -> Tensor:
        tower = self.net.audio
        if self._kind == "naflexvit":
            return self.net.encode_audio(self.native_input(media, shares), normalize=False)
        if self._kind != "htsat" or not self.training:  # HTSAT mixes its log-mel only while it trains
            mixed = {name: mix_with_mirror(media[name], shares) for name in ("waveform", "mel_fusion") if name in media}
            return self.encode_media(media | mixed)
        features = tower.encoder(self.native_input(media), mixup_lambda=shares, device=shares.device)["embedding"]
        return tower.proj(F.normalize(features, dim=-1) if tower.pre_norm else features)

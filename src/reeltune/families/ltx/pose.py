"""The adapter through which a pose video and a reference image steer LTX-Video."""

import torch
from torch import Tensor, nn

HIDDEN_WIDTH = 256


class PoseAdapter(nn.Module):
    """Its last layer starts at zero, so training starts from exactly the stock model.

    The output is added after the transformer's input projection. Added before it, the pose would have to
    share the few latent channels with the noise that the transformer must read.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.mix = nn.Linear(2 * channels, HIDDEN_WIDTH)
            self.out = nn.Linear(HIDDEN_WIDTH, width)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, pose: Tensor, reference: Tensor) -> Tensor:
        """Tokens [B, f·h·w, C] and [B, h·w, C] to a residual [B, f·h·w, width]."""
        in_every_frame = reference.repeat(1, pose.shape[1] // reference.shape[1], 1)
        both = torch.cat([pose, in_every_frame], dim=-1).to(self.mix.weight.dtype)
        residual: Tensor = self.out(nn.functional.gelu(self.mix(both)))
        return residual

"""NOVA: frames follow one another, and within a frame a small diffusion head fills in sets of tokens."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from reeltune.config.model import Task
from reeltune.config.section import Section, setting
from reeltune.errors import UserError
from reeltune.families import starters
from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset, check_fit

COARSEST_PATCH = 4  # latent pixels, in the temporal encoder
VIDEO = Geometry(fps=12, frame_step=4, size_multiple=32, time_ratio=4, space_ratio=8, channels=4)
IMAGE = Geometry(
    fps=12, frame_step=1, size_multiple=32, time_ratio=1, space_ratio=8, channels=4, max_frames=1
)
IMAGE_DEFAULTS = {"data.buckets": [[1, 1024, 1024]]}


class NOVAOptions(Section):
    loss_repeat: int = setting(4, "Noises that the head is trained on for each token.", ge=1)
    levels_per_token: bool = setting(
        True, "Each token draws its own noise level. false: train.noise_levels draws one per sample."
    )
    motion: float = setting(5, "The optical-flow score given with every prompt.", ge=0)
    checkpointing: int = setting(
        0,
        "Recompute MLPs: 1 in the temporal encoder, 2 also the spatial, 3 the head.",
        ge=0,
        le=3,
        neutral=True,
    )
    rounds: int = setting(64, "Sets of tokens in which a frame is generated.", ge=1, neutral=True)


class Size(NamedTuple):
    depth: int
    width: int
    heads: int

    @classmethod
    def parse(cls, name: str) -> Self:
        """An entry of the config's `arch`, such as vit_d16w1024. The starter adds heads: vit_d2w64h4."""
        if not (match := re.fullmatch(r"(?:vit|mlp)_d(\d+)w(\d+)(?:h(\d+))?", name)):
            raise UserError(f"model.name: reeltune does not know the NOVA architecture {name}. Use a preset.")
        depth, width, heads = match.groups()
        return cls(int(depth), int(width), int(heads or (12 if width == "768" else 16)))


def time_halvings(vae_config: Mapping[str, Any]) -> int:
    """Time is halved on the way into each 3D level of the encoder."""
    return sum("3D" in kind for kind in vae_config["down_block_types"][1:])


STARTER = Preset(
    hub_id=None,
    geometry=Geometry(fps=8, frame_step=1, size_multiple=32, time_ratio=1, space_ratio=8, channels=4),
    components=starters.ENCODERS,
    defaults={
        **starters.FROM_SCRATCH,
        "model.options": {"loss_repeat": 1, "rounds": 4},
        "decode.guidance": 1.5,
        "decode.steps": 10,
    },
)


class NOVASpec(FamilySpec):
    name = "nova"
    implementation = "reeltune.families.nova.family:NOVA"
    pipelines = ("NOVAPipeline",)
    options = NOVAOptions
    defaults = {
        "data.buckets": [[33, 480, 768]],
        "train.betas": [0.9, 0.95],
        "train.weight_decay": 0.02,
        "train.caption_dropout": 0.1,
        "decode.steps": 25,
        "decode.guidance": 5,
    }
    presets = {
        "starter-nova": STARTER,
        "nova-0.6b": Preset("BAAI/nova-d48w1024-osp480", VIDEO),
        "nova-image-0.3b": Preset("BAAI/nova-d48w768-sdxl1024", IMAGE, IMAGE_DEFAULTS),
        "nova-image-0.6b": Preset("BAAI/nova-d48w1024-sdxl1024", IMAGE, IMAGE_DEFAULTS),
        "nova-image-1.4b": Preset("BAAI/nova-d48w1536-sdxl1024", IMAGE, IMAGE_DEFAULTS),
    }

    def geometry(self, listing: Listing) -> Geometry:
        vae, transformer = listing.read_json("vae/config.json"), listing.read_json("transformer/config.json")
        time, space = 2 ** time_halvings(vae), 2 ** (len(vae["down_block_types"]) - 1)
        return Geometry(
            fps=VIDEO.fps,
            frame_step=time,
            size_multiple=space * COARSEST_PATCH,
            time_ratio=time,
            space_ratio=space,
            channels=vae["latent_channels"],
            max_frames=1 if transformer["video_base_size"][0] == 1 else None,
        )

    def defaults_for(self, listing: Listing) -> Mapping[str, Any]:
        frames = self.geometry(listing).max_frames or 33
        return {"data.buckets": [[frames, *listing.read_json("transformer/config.json")["image_size"]]]}

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:
        transformer, vae, text = config("transformer"), config("vae"), config("text_encoder")
        check_fit("vae", vae.get("latent_channels"), transformer.get("image_dim", VIDEO.channels))
        if transformer:
            check_fit(
                "text_encoder", text.get("hidden_size") or text.get("d_model"), transformer["text_token_dim"]
            )
        for name in transformer.get("arch", ()):
            Size.parse(name)
        unsupported = {
            "rotary positions": transformer.get("rotary_pos_embed"),
            "an image_stride other than 8": transformer.get("image_stride", 8) != 8,
            "shifted latents": vae.get("shift_factor") or vae.get("latents_mean"),
        }
        for feature, is_used in unsupported.items():
            if is_used:
                raise UserError(f"model.name: reeltune cannot run a NOVA model with {feature}. Use a preset.")


SPEC = NOVASpec()

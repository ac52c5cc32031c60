"""Pyramid Flow (miniFLUX): each latent frame is denoised at three rising sizes, given earlier frames."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from reeltune.config.model import Task
from reeltune.config.section import Section, setting
from reeltune.errors import UserError
from reeltune.families import starters
from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset, check_fit

Variant = Literal["384p", "768p", "image"]

HUB_ID = "rain1011/pyramid-flow-miniflux"
VAE_FOLDER = "causal_video_vae"
COARSEST_PATCH = 8  # latent pixels: a 2×2 patch at a quarter of the size
RELEASED = Geometry(fps=24, frame_step=8, size_multiple=64, time_ratio=8, space_ratio=8, channels=16)


class PyramidOptions(Section):
    variant: Variant | None = setting(None, "The transformer to train: 384p, 768p or image.")
    max_history: int | None = setting(None, "Most earlier latent frames that a frame sees. null: all.", ge=1)
    first_frame_weight: float = setting(1, "How often the first frame trains, against a later one.", gt=0)


BUCKETS = {"384p": [49, 384, 640], "768p": [49, 768, 1280], "image": [1, 1024, 1024]}


def _released(variant: str) -> Preset:
    return Preset(HUB_ID, RELEASED, {"data.buckets": [BUCKETS[variant]]}, options={"variant": variant})


STARTER = Preset(
    hub_id=None,
    geometry=Geometry(fps=8, frame_step=1, size_multiple=64, time_ratio=1, space_ratio=8, channels=4),
    components={
        "vae": starters.IMAGE_VAE,
        "text_encoder_2": starters.TEXT_ENCODER,
        "tokenizer_2": starters.TEXT_ENCODER,
    },
    defaults={
        **starters.FROM_SCRATCH,
        "model.options": {"max_history": 1, "first_frame_weight": 2},
        "train.steps": 1500,
        "train.batch_size": 32,
        "train.lr": 4e-3,
        "decode.guidance": 1.5,
        "decode.steps": 5,
    },
)


class PyramidSpec(FamilySpec):
    name = "pyramid"
    implementation = "reeltune.families.pyramid.family:PyramidFlow"
    pipelines = ()
    components = ("transformer", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    optional_components = ("transformer",)  # so that `check` can say which variant is missing
    text_encoders = components[2:]
    options = PyramidOptions
    defaults = {
        "train.lr": 5e-5,
        "train.betas": [0.9, 0.95],
        "train.weight_decay": 1e-4,
        "train.caption_dropout": 0.1,
        "decode.steps": 10,
        "decode.guidance": 5,
    }
    presets = {
        "starter-pyramid": STARTER,
        "pyramid-384p": _released("384p"),
        "pyramid-768p": _released("768p"),
    }

    def recognises(self, listing: Listing) -> bool:
        return bool(self._variants(listing))

    def geometry(self, listing: Listing) -> Geometry:
        vae = listing.read_json(f"{VAE_FOLDER}/config.json")
        time, space = (
            2 ** sum(vae.get(f"encoder_{axis}_down_sample", [True] * 3)) for axis in ("temporal", "spatial")
        )
        return Geometry(
            fps=RELEASED.fps,
            frame_step=time,
            size_multiple=space * COARSEST_PATCH,
            time_ratio=time,
            space_ratio=space,
            channels=vae.get("encoder_out_channels", RELEASED.channels),
        )

    def defaults_for(self, listing: Listing) -> Mapping[str, Any]:
        variant = self._variants(listing)[0]
        return {"model.options": {"variant": variant}, "data.buckets": [BUCKETS[variant]]}

    def subfolder(self, component: str, options: Any) -> str:
        if component == "transformer" and options.variant:
            return f"diffusion_transformer_{options.variant}"
        return VAE_FOLDER if component == "vae" else component

    def check(self, task: Task, config: Callable[[str], dict[str, Any]]) -> None:
        transformer, vae, clip = config("transformer"), config("vae"), config("text_encoder")
        if not transformer:
            if not clip:  # the starter, which makes its own
                return
            raise UserError(
                "model.options.variant must name a transformer that the model has as .safetensors: "
                "384p, 768p or image, for the folder diffusion_transformer_VARIANT."
            )
        if "num_single_layers" not in transformer:
            raise UserError(f"model.name: this Pyramid Flow is not a miniFLUX model. Use {HUB_ID}.")
        for key in ("interp_condition_pos", "use_temporal_causal"):
            if not transformer.get(key, True):
                raise UserError(f"model.name: reeltune cannot run a transformer without {key}. Use {HUB_ID}.")
        channels = vae.get("encoder_out_channels") or vae.get("latent_channels")
        check_fit("vae", channels, transformer["in_channels"] // 4)
        check_fit("text_encoder", clip.get("hidden_size"), transformer["pooled_projection_dim"])
        width = config("text_encoder_2").get("d_model")
        check_fit("text_encoder_2", width, transformer["joint_attention_dim"])

    def _variants(self, listing: Listing) -> list[str]:
        return [v for v in get_args(Variant) if f"diffusion_transformer_{v}/config.json" in listing.files]


SPEC = PyramidSpec()

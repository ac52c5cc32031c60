"""LTX-Video, and the starter model that runs through the same code."""

from reeltune.families.spec import FamilySpec, Geometry, Listing, Preset

RELEASED = Geometry(fps=25, frame_step=8, size_multiple=32, time_ratio=8, space_ratio=32, channels=128)

STARTER = Preset(
    hub_id=None,
    geometry=Geometry(fps=8, frame_step=1, size_multiple=16, time_ratio=1, space_ratio=16, channels=16),
    components={
        "vae": "stabilityai/sd-vae-ft-mse",
        "text_encoder": "google-t5/t5-small",
        "tokenizer": "google-t5/t5-small",
    },
    defaults={
        "data.buckets": [[9, 64, 64]],
        "train.mode": "full",
        "train.steps": 1200,
        "train.batch_size": 8,
        "train.lr": 3e-3,
        "train.schedule": "cosine",
        "train.warmup_steps": 100,
        "train.caption_dropout": 0.1,
        "train.validate_every": 200,
        "validate.batch_size": 8,
        "decode.guidance": 2,
        "decode.steps": 20,
    },
)


class LTXSpec(FamilySpec):
    name = "ltx"
    implementation = "reeltune.families.ltx.family:LTX"
    pipelines = ("LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline")
    defaults = {"data.buckets": [[49, 512, 768]], "decode.steps": 50}
    presets = {
        "starter": STARTER,
        "ltx-2b": Preset("Lightricks/LTX-Video", RELEASED),
        "ltx-2b-0.9.1": Preset("Lightricks/LTX-Video-0.9.1", RELEASED),
        "ltx-2b-0.9.5": Preset("Lightricks/LTX-Video-0.9.5", RELEASED),
        "ltx-13b": Preset("Lightricks/LTX-Video-0.9.7-dev", RELEASED),
    }

    def geometry(self, listing: Listing) -> Geometry:
        vae = listing.read_json("vae/config.json")
        halvings = 2 ** sum(vae["spatio_temporal_scaling"])
        time = vae.get("temporal_compression_ratio") or vae["patch_size_t"] * halvings
        space = vae.get("spatial_compression_ratio") or vae["patch_size"] * halvings
        return Geometry(
            fps=RELEASED.fps,
            frame_step=time,
            size_multiple=space,
            time_ratio=time,
            space_ratio=space,
            channels=vae["latent_channels"],
        )


SPEC = LTXSpec()

from diffusers import AutoencoderKLLTXVideo, LTXPipeline, LTXVideoTransformer3DModel

from reeltune.data.balls import FPS
from reeltune.families.ltx import RELEASED
from reeltune.families.ltx.objective import LTXObjective
from tests.families.cases import Case, Released, attention_layers, sharpen
from tests.support.checkpoints import save_tiny_ltx


def save(folder):
    vae = AutoencoderKLLTXVideo.from_pretrained(save_tiny_ltx(folder) / "vae")
    sharpen(vae.encoder, vae.encoder.conv_out.conv, 128, gain=3)
    vae.save_pretrained(folder / "vae")


def released(preset, billions, head_width=64, layers=28):
    size = {"attention_head_dim": head_width, "cross_attention_dim": 32 * head_width, "num_layers": layers}
    return Released(
        preset=preset,
        objective=lambda: LTXObjective(LTXVideoTransformer3DModel(**size), RELEASED),
        text={"features": (40, 4096), "mask": (40,)},
        conditions=lambda *size: {"mean": (128,), "std": (128,)},
        lora_layers=attention_layers("transformer.transformer_blocks", layers),
        billions=billions,
    )


CASES = [
    Case(
        name="ltx-t2v",
        save=save,
        shape=(9, 64, 96),
        stock=LTXPipeline.from_pretrained,
        stock_arguments={"frame_rate": FPS},
        released=(
            *(released(preset, 1.92) for preset in ("ltx-2b", "ltx-2b-0.9.1", "ltx-2b-0.9.5")),
            released("ltx-13b", 13, head_width=128, layers=48),
        ),
    )
]

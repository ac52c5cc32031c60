"""How videos are generated."""

from reeltune.config.section import Section, Shape, setting


class DecodeSettings(Section):
    prompts: list[str] = setting([], "Videos to generate after training. Empty: two dataset captions.")
    clips: list[str] = setting(
        [], "Clips that lend each prompt its image and control. Empty: chosen for you."
    )
    negative_prompt: str = setting("", "What guidance steers away from.")
    guidance: float = setting(3, "Classifier-free guidance; 1 switches it off.", ge=1)
    steps: int = setting(30, "Sampling steps.", ge=2)
    seed: int = setting(0, "Seeds the sampling noise.", ge=0, lt=2**63)
    size: Shape | None = setting(None, "[frames, height, width]. null: the most used bucket.")
    lora_strength: float = setting(1, "Scales the LoRA; 0 switches it off.")
    reconstructions: int = setting(2, "Cached latents to decode beside their source.", ge=0)

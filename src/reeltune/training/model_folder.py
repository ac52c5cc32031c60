"""The names of a model folder's weight files."""


def lora_file(network: str) -> str:
    return f"{'pytorch' if network == 'transformer' else network}_lora_weights.safetensors"


def comfyui_file(network: str) -> str:
    return f"comfyui/{network}_lora.safetensors"


def full_file(network: str) -> str:
    return f"{network}/diffusion_pytorch_model.safetensors"


def addition_file(name: str) -> str:
    return f"{name}.safetensors"

"""Choosing which of a model's weights train."""

import re

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from reeltune.config.train import TrainSettings
from reeltune.errors import UserError
from reeltune.families.base import Family, Objective, Tensors


def lora_config(objective: Objective, settings: TrainSettings) -> LoraConfig:
    targets = settings.lora_targets or objective.lora_targets
    return LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)


def trainable_objective(family: Family, settings: TrainSettings, dtype: torch.dtype, seed: int) -> Objective:
    """The model before its first step, on the CPU. What trains is float32; what is frozen is `dtype`."""
    objective = family.objective(dtype if settings.mode == "lora" else torch.float32)
    if settings.mode == "full" and not objective.networks and dtype != torch.float32:
        del objective  # only additions train, so the base need not be held in float32
        objective = family.objective(dtype)
    return make_trainable(objective, settings, seed)


def make_trainable(objective: Objective, settings: TrainSettings, seed: int) -> Objective:
    objective.requires_grad_(False)
    for name in objective.networks:
        network = objective.get_submodule(name)
        if settings.mode == "lora":
            _add_lora(network, lora_config(objective, settings), seed)
        else:
            for key, parameter in network.named_parameters(prefix=name):
                parameter.requires_grad_(not objective.stays_frozen(key))
    for name in objective.additions:
        objective.get_submodule(name).requires_grad_(True)
    for weight in trainable_weights(objective).values():
        weight.data = weight.data.float()
    return objective


def _add_lora(network: torch.nn.Module, config: LoraConfig, seed: int) -> None:
    if not any(re.fullmatch(config.target_modules, name) for name, _ in network.named_modules()):
        example = [name for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)]
        raise UserError(f"train.lora_targets matches no layer. Names look like {example[len(example) // 2]}.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, network)


def trainable_weights(objective: Objective) -> Tensors:
    return {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}


def set_lora_strength(objective: Objective, strength: float) -> None:
    for layer in objective.modules():
        if isinstance(layer, LoraLayer):
            layer.set_scale("default", strength)

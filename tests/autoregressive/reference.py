"""Comparing our networks with values that the authors' code gave for formula-defined weights."""

import json
import math
import zlib
from pathlib import Path

import pytest
import torch

REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())
TOLERANCE = 2e-4


def pattern(name, *shape):
    """Values in [−1, 1) that follow from the name alone."""
    j = torch.arange(math.prod(shape)) + zlib.crc32(name.encode()) % 10007
    return (2 * ((31 * j * j + 17 * j) % 10007).double() / 10007 - 1).float().view(shape)


def patterned(network):
    weights = {}
    for key, tensor in network.state_dict().items():
        values = pattern(key, *tensor.shape)
        if tensor.ndim > 1:
            weights[key] = values * math.sqrt(3 / tensor[0].numel())
        else:
            weights[key] = 0.1 * values + key.endswith("weight")
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


def assert_matches(tensor, expected):
    assert list(tensor.shape) == expected["shape"]
    flat = tensor.flatten()
    probe = [flat[j * (len(flat) - 1) // 11].item() for j in range(12)]
    actual = [flat.mean().item(), flat.square().mean().sqrt().item(), *probe]
    assert actual == pytest.approx([expected["mean"], expected["rms"], *expected["probe"]], abs=TOLERANCE)


def assert_released_keys(network_class, name):
    listing = REFERENCE[name]
    with torch.device("meta"):
        weights = network_class.from_config(listing["config"]).state_dict()
    expected = {
        key.format(i=i): shape
        for key, shape in listing["keys"].items()
        for i in range(listing["repeat"].get(key.partition(".{i}")[0], 1))
    }
    assert {key: list(tensor.shape) for key, tensor in weights.items()} == expected

"""Checking from their configs that a model's components fit together. Imports no torch."""

from reeltune.errors import UserError


def check_width(component: str, what: str, given: int | None, needed: int | None) -> None:
    """A width that a config leaves out is not checked."""
    if given and needed and given != needed:
        raise UserError(
            f"The {component} gives {given} {what}, but the transformer takes {needed}. "
            f"Check model.name and model.components.{component}."
        )

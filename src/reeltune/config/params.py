"""Reading and editing `params.yaml`.

ruamel.yaml reads it as DVC does (PyYAML takes `1e-4` for text) and keeps the user's comments.
"""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from reeltune.config.settings import FIELDS, FORMAT, flatten
from reeltune.errors import UserError
from reeltune.files import write_text
from reeltune.tables import check_format

COMMENT_COLUMN = 30


def load_yaml(path: Path, *, keep_comments: bool = False) -> Any:
    try:
        return YAML(typ="rt" if keep_comments else "safe").load(path.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8, which DVC requires. Save it as UTF-8.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        remedy = "Indent with spaces only" if "\\t" in cause else "Correct that line or the one before it"
        raise UserError(f"{path}{place} is not valid YAML: {cause}. {remedy}.") from None


def save_yaml(path: Path, document: object) -> None:
    yaml = YAML()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    text = io.StringIO()
    yaml.dump(document, text)
    write_text(path, text.getvalue())


def read_params(path: Path) -> dict[str, Any]:
    """The values that the file holds, by dotted key."""
    document = load_yaml(path) or {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold `key: value` lines. docs/configuration.md shows the form.")
    for key in document.keys() & {key for key in FIELDS if "." in key}:  # DVC would not see it change
        section, name = key.split(".")
        raise UserError(f"{path}: write {key} as `{name}:`, indented under {section}.")
    if not isinstance(found := document.get("format", FORMAT), int):
        raise UserError(f"{path}: format cannot be {found!r}. Write `format: {FORMAT}`, without quotes.")
    check_format(found, FORMAT, path)
    return flatten(document)


def write_params(path: Path, values: Mapping[str, Any]) -> None:
    """Set dotted keys in the file. A key that is new to it gets its description as a comment."""
    document = (load_yaml(path, keep_comments=True) if path.exists() else None) or CommentedMap()
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if section and not document.get(section):
            document[section] = CommentedMap()
            document.yaml_set_comment_before_after_key(section, before="\n")
        parent = document[section] if section else document
        is_new = name not in parent
        parent[name] = _styled(value)
        if is_new:
            parent.yaml_add_eol_comment(FIELDS[key].description, name, column=COMMENT_COLUMN)
    save_yaml(path, document)


def _styled(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list) and not any(isinstance(item, str) for item in value):
        numbers = CommentedSeq(value)
        numbers.fa.set_flow_style()
        return numbers
    return value


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`-S key=value` arguments as dotted keys. Values are YAML, except that a text setting takes any text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"-S {assignment}: expected key=value, such as -S train.lr=1e-4.")
        key = key.strip()
        is_text = key in FIELDS and FIELDS[key].annotation in (str, str | None)
        if is_text and text != "null" and not text.startswith(("'", '"')):
            overrides[key] = text
            continue
        try:
            overrides[key] = YAML(typ="safe").load(text)
        except YAMLError:
            raise UserError(
                f"-S {assignment}: the value is not valid YAML. Check brackets and quotes."
            ) from None
    return overrides

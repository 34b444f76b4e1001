"""Refuses a mistyped key before torch is imported, which takes seconds. `check` has the last word on every key."""

import ast
from collections.abc import Sequence
from dataclasses import fields

from rrl.config import Config
from rrl.config.check import section_schemas, unknown_key_message
from rrl.core import UserError
from rrl.registry import PACKAGE, REGISTERED_GROUPS, choices

SOURCES = {"algo": "algos/**/*.py", "model": "nn/memory/*.py"}


def refuse_typos(arguments: Sequence[str]) -> None:
    """For the `arguments` of `rrl train`. It refuses nothing if config files or plug-ins may add keys."""
    if any(it.startswith(("--config", "-cd", "plugins=")) for it in arguments):
        return
    schemas = section_schemas()
    known = [key.name for key in fields(Config)]
    known += [f"{name}.{key.name}" for name, schema in schemas.items() for key in fields(schema)]
    for parts in (it.lstrip("+").partition("=")[0].split(".") for it in arguments if "=" in it):
        path = ".".join(parts[: 1 + (parts[0] in schemas)])
        is_plain = all(map(str.isidentifier, parts)) and parts[0] not in ("hydra", *REGISTERED_GROUPS)
        if is_plain and path not in known and not choices(path):
            raise UserError(unknown_key_message(".".join(parts[:2]), [*known, *_built_in_keys()]))


def _built_in_keys() -> list[str]:
    """Those of the algorithms and memories, for a hint. They are read from the source, whose import needs torch."""
    return [
        f"{group}.{ast.unparse(line.target)}"
        for group, pattern in SOURCES.items()
        for file in sorted(PACKAGE.glob(pattern))
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name.endswith("Config")
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    ]

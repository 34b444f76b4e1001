"""Task files: `env=plant.yaml` stands for the `env.*` keys in that file."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rrl.config import dotted
from rrl.core import UserError, first_line, require

SUFFIXES = (".yaml", ".yml")
MAX_BYTES, MAX_VALUES = 1 << 20, 100_000


def is_task_file(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(SUFFIXES)


def with_task_file(values: dict[str, Any]) -> dict[str, Any]:
    """`values` by dotted key, in which a task file is replaced by its keys. Typed keys win over the file's."""
    if not is_task_file(values.get("env")):
        return values
    return read_task_file(Path(values["env"])) | {key: value for key, value in values.items() if key != "env"}


def read_task_file(path: Path) -> dict[str, Any]:
    """Its values by dotted key. A run's config.yaml serves too, since its keys may also stand under `env:`."""
    path = path.expanduser().absolute()
    require(path.is_file(), f"There is no task file {path}. `rrl inspect env.dataset=FILE` drafts one.")
    task = load_yaml(path)
    task = task.get("env", task) if isinstance(task, dict) else task
    require(task and isinstance(task, dict), f"{path} must hold keys, such as `dataset: log.csv`. See docs/tasks.md.")
    values = {f"env.{key.removeprefix('env.')}": value for key, value in dotted(task).items()}
    if isinstance(name := values.get("env.dataset"), str):
        beside = path.parent / Path(name).expanduser()
        is_id = not beside.exists() and name.rpartition("-v")[2].isdigit()  # a Minari id or a D4RL name
        values["env.dataset"] = name if is_id else str(beside)
    return values


def load_yaml(path: Path) -> Any:
    """Plain data of a bounded size. Interpolations are not resolved."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than a config's limit of {MAX_BYTES:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        _require_few_values(yaml.compose(text, yaml.SafeLoader), path)
        return OmegaConf.to_container(OmegaConf.create(text))
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        hint = " A formula that starts with ` or holds `: ` needs quotes around it." * ("`" in problem)
        raise UserError(f"{path} is not valid YAML: {problem}{hint}") from error
    except (OmegaConfBaseException, ValueError, AssertionError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as a config: {first_line(error)}.") from error


def _require_few_values(root: yaml.Node | None, path: Path) -> None:
    """A few lines of aliases that repeat one another can stand for billions of values."""
    nodes: list[Any] = [root]
    for node in nodes:
        require(len(nodes) <= MAX_VALUES, f"{path} holds more than {MAX_VALUES:,} values. Remove its aliases.")
        nodes += node if isinstance(node, tuple) else node.value if isinstance(node, yaml.CollectionNode) else ()

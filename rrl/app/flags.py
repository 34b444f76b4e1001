"""The `--flags` of `rrl train`, which may stand anywhere among its `key=value` arguments."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from rrl.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See rrl --help.")


def train_flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--config-dir", "-cd")
    return parser.parse_intermixed_args(list(arguments))

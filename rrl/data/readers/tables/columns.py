"""Assigns a table's columns to roles such as observation or reward, from `env.columns` or else from their names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rrl.config import COLUMN_ROLES, as_list
from rrl.core import UserError, format_names, normalize_name, require, shell_argument, suggest

Roles: TypeAlias = dict[str, list[str]]

# The usual names for each single-column role, without separators and in order of preference.
USUAL_NAMES = {
    "reward": "nextreward reward rewards rew rews r",
    "time": "step steps timestep timesteps stepid stepidx stepindex stepnumber episodestep frameindex "
    "transitionnumber iteration time timestamp timestamps datetime t date datum",
    "terminated": "nextterminated terminated terminateds terminal terminals termination terminations isterminal",
    "truncated": "nexttruncated truncated truncateds truncation truncations timeout timeouts timelimittruncated",
    "done": "nextdone done dones isdone",
    "start": "episodestart episodestarts isfirst newepisode",
    "end": "episodeterminal episodeterminals episodeend episodeends islast",
}
# All matching columns together form the episode id, because each simulator may number its own episodes.
IDS = r"(episode|ep|traj|trajectory|env|worker)(ids?|idx|index|no|num|number)?|(eps|run|mdp)(ids?|idx|index)|episodes"
STEMS = {
    "observation": ["observations?|obs", "states?", "[os](?=_?[0-9]|$)"],
    "action": ["actions?|acts?", "a(?=_?[0-9]|$)"],
}
NEXT, BEFORE = r"^(next|new)_?|_?(next|tp1|prime)(?=_|$)|_?after(?=(_[0-9]+)*$)", r"_before(?=(_[0-9]+)*$)"
ACTION_METADATA = "(log)?prob(ability|abilitie)?|logp|logit|mask|dist|distribution|name|entropy"
MASKS = r"actions?_?masks?(_.*|[0-9]+)?"
UNIT = r"\s*[(\[][^0-9()\[\]]*[)\]]\s*$"  # as in `Time (sec)`
MULTI_COLUMN = ("observation", "next_observation", "action", "episode", "mask", "time")


class UnknownColumns(UserError):
    """Neither the settings nor the columns' names say which columns hold the observation or the action."""


def matching_columns(pattern: str, names: Sequence[str]) -> list[str]:
    """The `names` that match `pattern`, which is a name or a `prefix*`, ignoring letter case."""
    if pattern in names:
        return [name for name in names if name == pattern]
    if not pattern.endswith("*"):
        return [name for name in names if normalize_name(name) == normalize_name(pattern) != ""]
    prefix = normalize_name(pattern[:-1] + "x")[:-1]  # keeps a separator at its end
    return _natural_order([name for name in names if normalize_name(name).startswith(prefix) and name.strip()])


def count_known(names: Sequence[str], mapping: Mapping[str, Any]) -> int:
    """How many of `names` are mapped or conventional column names. This shows how much a row looks like a header."""
    patterns = [str(pattern) for value in mapping.values() for pattern in as_list(value)]
    mapped = {name for pattern in patterns for name in matching_columns(pattern, names)}
    return len(mapped.union(*conventional_roles(names).values()))


def one_column(role: str, pattern: str, names: Sequence[str], file: str) -> str:
    if len(found := matching_columns(pattern, names)) != 1:
        problem = f"env.columns.{role} has {pattern}, but {file} has {len(found) or 'no'} such columns"
        raise UserError(f"{problem}. {suggest(pattern, names)}")
    return found[0]


def index_roles(names: Sequence[str], mapping: Mapping[str, Any], file: str) -> Roles:
    """The columns of the time and the episode id alone."""
    roles = {role: conventional_roles(names)[role] for role in ("time", "episode")}
    for role in (role for role in roles if mapping.get(role) is not None):
        roles[role] = [one_column(role, str(pattern), names, file) for pattern in as_list(mapping[role])]
    return roles


def assign_roles(names: Sequence[str], mapping: Mapping[str, Any], file: str) -> Roles:
    """The columns of each role that has any."""
    given = {role: list(map(str, as_list(mapping[role]))) for role in COLUMN_ROLES if mapping.get(role) is not None}
    exact = [pattern for patterns in given.values() for pattern in patterns if not pattern.endswith("*")]
    taken = {name for pattern in exact for name in matching_columns(pattern, names)}
    roles, successors = dict[str, list[str]](), _successors(names)
    for role, patterns in given.items():
        roles[role] = []
        for pattern in patterns:
            found = [name for name in matching_columns(pattern, names) if pattern[-1:] != "*" or name not in taken]
            if role == "observation":
                later = set(map(successors.get, found))
                found = [name for name in found if name not in later]
            if not found:
                hint = suggest(pattern, names) if len(names) < 30 else f"It has {format_names(names)}."
                if role == "reward" and re.search(r"^\s*[-\u2212]|[*/+(]|\s-\s", pattern.removesuffix("*")):
                    hint = f"It takes a column's name. For a formula, write {shell_argument('env.reward', pattern)}."
                raise UserError(f"env.columns.{role} has {pattern}, but {file} has no such column. {hint}")
            roles[role] += found
        taken |= set(roles[role])
    if "start" not in roles and (starts := conventional_roles(roles.get("episode", [])).get("start")):
        roles["start"], roles["episode"] = starts, []
    roles = conventional_roles([name for name in names if name not in taken]) | roles
    if "next_observation" not in given:
        following = [successors.get(name, "") for name in roles["observation"]]
        roles["next_observation"] = following if all(following) and taken.isdisjoint(following) else []

    for role in ("observation", "action"):
        if not roles.get(role):
            problem = f"{file} has no column with a name like {role} or {role}_0; it has {format_names(names)}"
            remedy = f"Name them: env.columns.{role}=[first,second] or env.columns.{role}=prefix*"
            raise UnknownColumns(f"{problem}.\n{remedy}. `rrl inspect` lists the columns, and drafts a task file.")
    for role, found in roles.items():
        several = role in MULTI_COLUMN and (role != "time" or (role in given and len(found) == 2))  # a date and a clock
        require(several or len(found) < 2, f"{file} has {format_names(found)} for one {role}. Map one.")
        keys = [normalize_name(name) if role not in given else name for name in found]
        require(len(set(keys)) == len(keys), f"{file} has a name twice among {format_names(found)}. Rename one.")
    return {role: found for role, found in roles.items() if found}


def conventional_roles(names: Sequence[str]) -> Roles:
    joined = [(name, normalize_name(name).replace("_", "")) for name in names]
    no_units = [(name, normalize_name(re.sub(UNIT, "", name)).replace("_", "")) for name in names]
    roles = {"episode": [name for name, key in joined if re.fullmatch(IDS, key)]}
    roles["mask"] = _natural_order([name for name in names if re.fullmatch(MASKS, normalize_name(name))])
    for role, words in USUAL_NAMES.items():
        # A unit may follow the name, but `T (°C)` and `R (ohm)` are no time and no reward.
        searches = [(word, joined) for word in words.split()] + [(it, no_units) for it in words.split() if len(it) > 3]
        roles[role] = next(filter(None, ([name for name, key in keys if key == word] for word, keys in searches)), [])

    next_columns = set(_successors(names).values())
    current = [name for name in names if name not in next_columns]

    def with_stem(stem: str, ending: str) -> list[str]:
        return _natural_order([name for name in current if re.fullmatch(f"({stem}){ending}", normalize_name(name))])

    observations = (with_stem(stem, "([0-9_].*)?") for stem in STEMS["observation"])
    several = f"([0-9_](?!(.*_)?({ACTION_METADATA})s?(_|$)).*)"
    actions = (with_stem(stem, "_?[0-9]*" if with_stem(stem, "") else several) for stem in STEMS["action"])
    return roles | {"observation": next(filter(None, observations), []), "action": next(filter(None, actions), [])}


def _successors(names: Sequence[str]) -> dict[str, str]:
    """Maps each column to the column with its next-step value, such as obs_0 to next_obs_0, if there is one."""

    def plain(name: str) -> str:
        """state_after_x follows state_before_x, but temp_after_cooler is a reading of its own."""
        return re.sub(r"^(observations?|obs|states?)_(before|after)(_.*)", r"\1\3_\2", normalize_name(name))

    def stem(name: str, marks: str) -> str:
        return re.sub(r"^(observations?|obs|states?)_?", "obs", re.sub(marks, "", plain(name)))

    keys = set(map(normalize_name, names))

    def is_next(name: str) -> bool:
        key = plain(name)
        second = key[-1:] == "2" and key[:-1] in keys and not {f"{key[:-1]}1", f"{key[:-1]}3"} & keys
        return second or name.rstrip().endswith(("'", "_")) or bool(re.search(NEXT, key))

    next_names = [name for name in names if is_next(name)]
    by_stem = {stem(name, NEXT if re.search(NEXT, plain(name)) else "2$"): name for name in next_names}
    return {name: by_stem[key] for name in names if not is_next(name) and (key := stem(name, BEFORE)) in by_stem}


def _natural_order(names: list[str]) -> list[str]:
    """Sort obs_2 before obs_10. Names that differ in more than their numbers keep the file's order."""
    if len({re.sub("[0-9]+", "", normalize_name(name)) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: list(map(int, re.findall("[0-9]{1,18}", name))))

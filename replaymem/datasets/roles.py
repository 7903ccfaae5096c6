"""Finds which of a file's columns are its observations, its actions and so on, by their names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._files.identify import ForeignFileError, listed
from .._util.coerce import brief
from .readers.columns import in_natural_order

_OBS = "obs obses observation observations state states state_feature state_features"
USUAL_NAMES = {
    role: names.split()
    for role, names in {
        "obs": _OBS,
        "action": "action actions act acts",
        "reward": "reward rewards rew rews",
        "next_obs": " ".join(f"next_{name} {name}_next new_{name}" for name in _OBS.split()),
        "terminated": "terminated terminal terminals terminations is_terminal",
        "truncated": "truncated truncations truncates timeout timeouts",
        "done": "done dones is_done",
        "episode": "episode episodes episode_id episode_ids episode_index episode_idx eps_id "
        "episode_number episode_num traj_id trajectory_id",
        "step": "step t timestep timesteps time_step step_id step_index step_idx step_number "
        "transition_number frame_index",
        "env": "env_id env_ids env_index env_idx",
        "episode_starts": "episode_starts episode_start is_first",
        "episode_ends": "episode_ends episode_end",
        "episode_lengths": "episode_lengths traj_lengths",
    }.items()
}
_VECTORS = {"obs", "action", "next_obs"}
_NUMBERED = re.compile(r"(.*?[^\W\d_])[\W_]*(\d{1,9})\]?")
_MOST_LISTED = 30

Roles = dict[str, list[str]]
"""The names of the columns that hold each role, in order."""


def _plain(name: str) -> str:
    """Letters and digits alone, so that "Episode ID" is episode_id."""
    return re.sub(r"[\W_]+", "", name).casefold()


_ROLE_OF = {_plain(name): role for role, names in USUAL_NAMES.items() for name in names}


def vectors_in(names: Iterable[str]) -> dict[str, list[str]]:
    """Columns such as x_0 and x_1, in order, by their stem."""
    stems: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        if numbered := _NUMBERED.fullmatch(name):
            stems.setdefault(numbered[1], []).append((int(numbered[2]), name))
    return {stem: [name for _, name in sorted(parts)] for stem, parts in stems.items()}


def checked(mapping: Any) -> dict[str, list[str]]:
    """The option `columns`. An empty list leaves a role unread."""
    if not isinstance(mapping, Mapping | None):
        raise TypeError(f"columns must be a dict such as {{'obs': 'x'}}, got {brief(mapping)}")
    given = {}
    for role, names in (mapping or {}).items():
        if role not in USUAL_NAMES:
            raise ValueError(f"the keys of columns are {', '.join(USUAL_NAMES)}, and not {role!r}")
        given[role] = [] if names in (None, "") else [names] if isinstance(names, str) else names
        if not isinstance(given[role], list | tuple) or not all(
            type(n) is str for n in given[role]
        ):
            raise TypeError(
                f"columns[{role!r}] must be a name or a list of names, got {brief(names)}"
            )
    return given


def count_known(names: Collection[str], mapping: Roles) -> int:
    """How many of these names are usual or mapped, which tells a header from a title."""
    asked = {_plain(name) for names in mapping.values() for name in names}
    stems = {_plain(name) for name in [*names, *vectors_in(names)]}
    return len(stems & (asked | _ROLE_OF.keys()))


def find_roles(file: str, names: Collection[str], mapping: Roles, is_table: bool) -> Roles:
    """Only in a table may a vector be spread over numbered columns."""
    vectors = vectors_in(names) if is_table else {}
    roles = {
        role: [name for each in given for name in _meant(file, each, names, vectors)]
        for role, given in mapping.items()
    }
    taken = {name for each in roles.values() for name in each}
    choices: dict[str, list[tuple[str, list[str]]]] = {}
    for stem, parts in [*((name, [name]) for name in names), *vectors.items()]:
        role = _ROLE_OF.get(_plain(stem))
        fits = role is not None and (parts == [stem] or role in _VECTORS)
        if role and fits and role not in roles and not taken.intersection(parts):
            choices.setdefault(role, []).append((stem, parts))
    if "obs" in choices and "obs" not in roles:
        roles["obs"] = _the_one(file, "obs", choices.pop("obs"))
    following = [f"next_{name}" for name in roles.get("obs", [])]
    if following and "next_obs" not in roles and set(following) <= set(names):
        roles["next_obs"] = following
    for role, found in choices.items():
        if role == "next_obs":  # the next value of another column is no next observation
            unread = {_plain(n) for n in [*names, *vectors]} - _stems(roles.get("obs", []))
            found = [each for each in found if _plain(each[0]).removeprefix("next") not in unread]
        if found and role not in roles:
            roles[role] = _the_one(file, role, found)
    return {role: found for role, found in roles.items() if found}


def _stems(names: list[str]) -> set[str]:
    return {_plain(name) for name in [*names, *vectors_in(names)]}


def _the_one(file: str, role: str, found: list[tuple[str, list[str]]]) -> list[str]:
    stem, parts = found[0]
    if len(found) > 1:
        raise ValueError(
            f"{file} has {parts[0]!r} and {found[1][1][0]!r}, and only one can be {role}; choose "
            f"as in columns={{{role!r}: {stem!r}}} (or --column {role}={stem})"
        )
    numbers = [int(match[2]) for name in parts if (match := _NUMBERED.fullmatch(name))]
    if numbers and numbers != list(range(min(numbers[0], 1), len(numbers) + min(numbers[0], 1))):
        raise ValueError(
            f"the numbers of {listed(parts, _MOST_LISTED)} in {file} skip or repeat; if no column "
            f"was lost, pass columns={{{role!r}: {stem!r}}} (or --column {role}={stem})"
        )
    return parts


def _meant(file: str, given: str, names: Collection[str], vectors: Roles) -> list[str]:
    """A column, a numbered vector, a pattern with a star, or several of those joined by a plus."""
    if given in names:
        return [given]
    if given in vectors:
        return vectors[given]
    if "+" in given:
        return [name for part in given.split("+") for name in _meant(file, part, names, vectors)]
    pattern = re.sub(r"[\[?]", r"[\g<0>]", given)
    if found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return in_natural_order(found) if len(vectors_in(found)) == 1 else found
    raise ValueError(f"{file} has no column {given!r}, only {listed(list(names), _MOST_LISTED)}")


def require(noun: str, names: Collection[str], roles: Roles, *needed: str) -> None:
    """Refuse a file that lacks one of these roles, with a mapping in its own names."""
    if not (lacking := [role for role in needed if role not in roles]):
        return
    taken = {name for each in roles.values() for name in each}
    free = [name for name in names if name not in taken] or ["NAME"]
    example = {role: free[min(n, len(free) - 1)] for n, role in enumerate(lacking)}
    flags = " ".join(f"--column {role}={name[:60]!r}" for role, name in example.items())
    shown = {role: name[:60] for role, name in example.items()}
    raise ForeignFileError(
        f"{noun} of {listed(list(names), _MOST_LISTED)}, with no usual name for "
        f"{' or '.join(lacking)}. If it holds steps, map its columns as in columns={shown} (or "
        f"{flags}); several are joined as in 'x+y' or 'joint_*', and the keys are "
        f"{', '.join(USUAL_NAMES)}"
    )

"""Schedules as JSON. The names and arguments here are a stored format."""

import copyreg
from collections.abc import Mapping
from typing import Any

from ema_jax.schedules import _decays
from ema_jax.schedules._schedule import Schedule, ScheduleLike, as_schedule

_FACTORIES = {
    factory.__name__: factory
    for factory in (
        _decays.constant,
        _decays.cosine,
        _decays.debiased,
        _decays.dynamic,
        _decays.half_life,
        _decays.inverse_power,
        _decays.power,
        _decays.uniform,
        _decays.at_least,
        _decays.every,
        _decays.only_on,
        _decays.shifted,
        _decays.start_at,
    )
}


def to_config(schedule: ScheduleLike) -> dict[str, Any]:
    """A dict that `json.dumps` takes: the schedule's name and its arguments.

    Examples:
        >>> to_config(_decays.every(4, _decays.power(0.1)))
        {'name': 'every', 'k': 4, 'schedule': {'name': 'power', 'sigma_rel': 0.1}}
    """
    schedule = as_schedule(schedule)
    config: dict[str, Any] = {"name": schedule._name}
    for name, value in schedule._arguments:
        if not isinstance(value, Schedule | int | float | None):
            raise ValueError(
                f"A schedule that holds {value!r} has no config. "
                "Build it from ema_jax.schedules, with Python numbers."
            )
        config[name] = to_config(value) if isinstance(value, Schedule) else value
    return config


def from_config(config: Mapping[str, Any]) -> Schedule:
    """The schedule that `to_config` described."""
    if not isinstance(config, Mapping) or str(config.get("name")) not in _FACTORIES:
        raise ValueError(
            f"{config!r} is not a schedule's config: a dict whose 'name' is one of "
            f"{', '.join(_FACTORIES)}."
        )
    arguments: dict[str, Any] = {
        name: from_config(value) if isinstance(value, Mapping) else value
        for name, value in config.items()
    }
    try:
        return _FACTORIES[arguments.pop("name")](**arguments)
    except TypeError as error:
        raise ValueError(f"{config!r} has the wrong arguments: {error}") from None


def remake(name: str, arguments: tuple[tuple[str, Any], ...]) -> Schedule:
    """The schedule that a pickle describes. Pickles name this function, so it stays here."""
    if name == "function":
        return as_schedule(dict(arguments)["function"])
    return _FACTORIES[name](**dict(arguments))


# A schedule's formula is a closure, so it is pickled as the call that made it.
copyreg.pickle(Schedule, lambda schedule: (remake, (schedule._name, schedule._arguments)))

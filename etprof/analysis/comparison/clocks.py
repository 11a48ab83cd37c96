"""The questions of `analysis.clocks`, as functions of tables."""

from collections.abc import Hashable

from etprof.analysis.tables import Tables


def origin(tables: Tables) -> str:
    return tables.origin


def clock(tables: Tables) -> Hashable:
    return tables.clock


def untraced_on_host(tables: Tables) -> bool:
    return tables.untraced

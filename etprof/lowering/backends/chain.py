"""A list of backends or of the user's partitioners. Each takes what the earlier ones left."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from etprof.delegates import reader_for
from etprof.errors import EtprofError
from etprof.lowering.backends.backend import Backend, ScriptLines, Simulator
from etprof.records.number_format import Format
from etprof.records.recipe import Recipe


@dataclass(frozen=True)
class Link:
    """One item: a named backend, or a user's partitioner with its delegate's backend."""

    name: str
    backend: Backend
    partitioner: Any = None

    def partitioners(self) -> list[Any]:
        return self.backend.partitioners() if self.partitioner is None else [self.partitioner]


class Foreign(Backend):
    """Stands for a delegate that etprof has no backend for, so it has no default quantizer."""

    def __init__(self, partitioner: Any) -> None:
        self._kind = type(partitioner).__name__

    def quantizer(self, number_format: Format) -> Any:
        cause = f"etprof does not know which quantizer suits a {self._kind}"
        raise EtprofError("Choosing the recipe", cause, "recipe= that backend's own Quantizer")


class Chain(Backend):
    """The first link decides how the model is quantized."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links, self._first = links, links[0].backend
        self._partitioners = [(each, link) for link in links for each in link.partitioners()]
        named = [link.backend for link in links if link.partitioner is None]
        self.options = tuple(option for backend in named for option in backend.options)
        self.mixes_formats = self._first.mixes_formats
        self.has_wide_activations = self._first.has_wide_activations
        if links[0].partitioner is None:
            self.default_recipe = self._first.default_recipe
            self.own_formats = self._first.own_formats

    def partitioners(self) -> list[Any]:
        return [partitioner for partitioner, _ in self._partitioners]

    def script_lines(self) -> ScriptLines | None:
        found = [link.backend.script_lines() for link in self._links]
        parts = [each for each in found if each]
        if len(parts) < len(found) or any(link.partitioner for link in self._links):
            return None
        return ScriptLines(
            imports=tuple(line for part in parts for line in part.imports),
            partitioners=tuple(each for part in parts for each in part.partitioners),
            keep_portable=next((part.keep_portable for part in parts if part.keep_portable), ""),
            refuses=lambda node, program: any(part.refuses(node, program) for part in parts),
        )

    def check_recipe(self, recipe: Recipe) -> None:
        self._first.check_recipe(recipe)

    def quantizer(self, number_format: Format) -> Any:
        return self._first.quantizer(number_format)

    def keep_float(self, quantizer: Any, kept: Callable[[Any], bool]) -> Any:
        return self._first.keep_float(quantizer, kept)

    def add_formats(self, quantizer: Any, formats: Mapping[Format, Callable[[Any], bool]]) -> Any:
        return self._first.add_formats(quantizer, formats)

    def keep_portable(self, partitioner: Any, kept: Callable[[Any], bool]) -> Any:
        link = next(link for each, link in self._partitioners if each is partitioner)
        return link.backend.keep_portable(partitioner, kept)

    def _backends(self) -> dict[str, Backend]:
        return {link.name: link.backend for link in self._links}

    @contextmanager
    def collect_refusals(self) -> Iterator[dict[str, str]]:
        """Where there are several backends, each reason starts with the one that gave it."""
        joined: dict[str, str] = {}
        with ExitStack() as stack:
            found = {
                reader_for(name).title: stack.enter_context(backend.collect_refusals())
                for name, backend in self._backends().items()
            }
            yield joined
        for title, reasons in found.items():
            for node, reason in reasons.items():
                own = f"{title}: {reason.rstrip('.')}." if len(found) > 1 else reason
                joined[node] = f"{joined[node]} {own}" if node in joined else own

    def compile(
        self, partition: Callable[[], Any], finish: Callable[[Any], Any], probe: bool = False
    ) -> tuple[Any, Simulator | None]:
        """Partition inside every backend's `compile`, so that each can record what it needs."""
        for backend in self._backends().values():
            partition = partial(_partition_under, backend, partition, probe)
        return finish(partition()), None


def _partition_under(backend: Backend, partition: Callable[[], Any], probe: bool) -> Any:
    manager, _ = backend.compile(partition, lambda manager: manager, probe)
    return manager

"""The user's example, calibration data and samples, as batches shaped like the example."""

import inspect
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from etprof.errors import EtprofError, stage
from etprof.records.program import Method

DEFAULT_SAMPLES = 4

leaves = pytree.tree_leaves


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with a name from its place: "logits", "0", "boxes.1"; or "output" if the tree is one leaf."""
    return [
        (".".join(str(key).strip("[].'") for key in path) or "output", leaf)
        for path, leaf in pytree.tree_leaves_with_path(tree)
    ]


def to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: Any = None

    def flat(self) -> list[Any]:
        """In the order that export gives a program's inputs, which is not the signature's."""
        return leaves((self.args, self.kwargs))

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.flat() if isinstance(leaf, torch.Tensor)]

    def map(self, change: Callable[[Any], torch.Tensor], kind: type = torch.Tensor) -> "Batch":
        args, kwargs = pytree.tree_map_only(kind, change, (self.args, self.kwargs))
        return Batch(args, kwargs, self.label)

    def copy(self) -> "Batch":
        """For a model that may write to its inputs."""
        return self.map(torch.clone)


def example(args: Any, kwargs: Mapping[str, Any] | None) -> Batch | None:
    """A private copy of the user's example, or None if there is none."""
    if args is None and not kwargs:
        return None
    if (
        isinstance(args, Mapping) and not isinstance(args, dict) and not kwargs
    ):  # a tokenizer's output
        args, kwargs = (), args
    if not isinstance(kwargs or {}, Mapping):
        raise EtprofError(
            "Reading the inputs",
            f"kwargs is a {type(kwargs).__name__}",
            "pass a dict of keyword inputs",
        )
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    batch = Batch(args, dict(kwargs or {})).map(torch.tensor, np.ndarray)
    if elsewhere := {str(tensor.device) for tensor in batch.tensors()} - {"cpu"}:
        raise EtprofError(
            "Reading the inputs",
            f"an input is on {min(elsewhere)}",
            "move the model and inputs to the CPU",
        )
    return batch.map(lambda tensor: tensor.detach().clone())


def made_up(method: Method) -> Batch:
    """Seeded inputs of the stated shapes. Integers are zeros, the one value that is always a valid index."""
    generator = torch.Generator().manual_seed(0)

    def value(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        floating = dtype.is_floating_point
        return (
            torch.randn(shape, generator=generator).to(dtype)
            if floating
            else torch.zeros(shape, dtype=dtype)
        )

    with stage("Making up inputs", "pass args="):
        return Batch(
            tuple(
                v.frozen if v.shape is None else value(v.shape, getattr(torch, v.dtype))
                for v in method.inputs
            )
        )


def ordered(batch: Batch, method: Method) -> Batch:
    """`batch` with its keywords in the program's order, which is the one that they had at export."""
    if len(batch.kwargs) < 2:
        return batch
    if batch.kwargs.keys() != {*method.keywords}:
        cause = f"the program was exported with the keywords {list(method.keywords)}, and got {list(batch.kwargs)}"
        raise EtprofError(
            "Reading the inputs", cause, "pass the inputs as they were passed to export"
        )
    return Batch(batch.args, {name: batch.kwargs[name] for name in method.keywords})


def parameter_names(model: Any) -> list[str]:
    parameters = (
        inspect.signature(model.forward).parameters.values() if hasattr(model, "forward") else ()
    )
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


class Data:
    """Any iterable of batches, fitted to the example as it is read. A one-shot iterator is read only once."""

    def __init__(
        self, name: str, source: Any, like: Batch, names: Sequence[str], dynamic: bool
    ) -> None:
        if isinstance(source, torch.Tensor | np.ndarray | Mapping):
            source = [source]
        if isinstance(source, str | bytes) or not (
            isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise EtprofError(
                f"Reading {name}", f"it is a {type(source).__name__}", "pass an iterable of batches"
            )
        self._name, self._source, self._like, self._names, self._dynamic = (
            name,
            source,
            like,
            names,
            dynamic,
        )
        self._head: list[Batch] = []
        self._rest: Iterator[Batch] | None = self._read() if isinstance(source, Iterator) else None
        self._spool: Any = None
        self.dropped = 0  # rows that did not fill a batch of the example's size

    def first(self) -> list[Batch]:
        """The first few batches, which iterating still gives."""
        if not self._head:
            self._head = [
                batch.copy()
                for batch in itertools.islice(self._rest or self._read(), DEFAULT_SAMPLES)
            ]
        return self._head

    def make_repeatable(self) -> None:
        """Spool a one-shot iterator to a nameless file, so that memory stays flat however often it is read."""
        if self._rest is not None and self._spool is None:
            spool, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
            for batch in self:
                pickle.dump(batch.copy(), spool)
                self._count += 1
            self._spool = spool

    def __iter__(self) -> Iterator[Batch]:
        if self._spool is not None:
            self._spool.seek(0)
            return (pickle.load(self._spool) for _ in range(self._count))
        return self._read() if self._rest is None else itertools.chain(self._head, self._rest)

    def _read(self) -> Iterator[Batch]:
        count = self.dropped = 0
        with stage(
            f"Reading {self._name}",
            "pass an iterable of batches, each shaped like the example input",
        ):
            for number, item in enumerate(self._source):
                for batch in self._sized(
                    self._arranged(item, number).map(torch.tensor, np.ndarray), number
                ):
                    count += 1
                    yield batch
        if not count:
            cause = (
                "no batch is as large as the example"
                if self.dropped
                else "it is empty, or was already used up"
            )
            raise EtprofError(
                f"Reading {self._name}",
                cause,
                "pass at least one batch shaped like the example input",
            )

    def _wrong(self, number: int, cause: str) -> EtprofError:
        return EtprofError(
            f"Reading {self._name}",
            f"batch {number} {cause}",
            "pass batches shaped like the example",
        )

    def _arranged(self, item: Any, number: int) -> Batch:
        """`item` with the example's split into positional and keyword arguments. Constants may be left out."""
        like = self._like
        positional = [
            self._names[i] if i < len(self._names) else f"#{i}" for i in range(len(like.args))
        ]
        slots = dict(zip(positional, like.args)) | like.kwargs
        needed = [
            name
            for name, value in slots.items()
            if any(isinstance(v, torch.Tensor) for v in leaves(value))
        ]
        if (
            isinstance(item, tuple | list)
            and len(item) == 2
            and isinstance(item[0], Mapping)
            and {*needed} <= {*item[0]}
        ):
            item = {**item[0], "#label": item[1]}
        if isinstance(item, Mapping) and {*needed} <= {*item}:
            given = dict(item)
        else:
            items = list(item) if isinstance(item, tuple | list) else [item]
            order = sorted(
                slots,
                key=lambda name: (
                    self._names.index(name) if name in self._names else len(self._names)
                ),
            )
            # With constants in the example, one item more than its tensors is a label unless it is that constant.
            whole = len(items) >= len(order) and all(
                name in needed or not isinstance(value, torch.Tensor)
                for name, value in zip(order, items)
            )
            order = order if whole else [name for name in order if name in needed]
            if not len(order) <= len(items) <= len(order) + 1 or (
                isinstance(item, Mapping) and len(needed) > 1
            ):
                raise self._wrong(
                    number, f"has {len(items)} items, and the model takes {', '.join(needed)}"
                )
            given = dict(zip([*order, "#label"], items))
        extra = [name for name in given if name not in slots]
        labels = [name for name in extra if "label" in name] or extra
        if len(labels) > 1:
            raise self._wrong(
                number,
                f"has {', '.join(extra)}, which the example does not; only one can be a label",
            )
        values = slots | given
        label = given[labels[0]] if labels else None
        return Batch(
            tuple(values[name] for name in positional),
            {name: values[name] for name in like.kwargs},
            label,
        )

    def _sized(self, batch: Batch, number: int) -> Iterator[Batch]:
        """A program has the example's batch size, so a larger batch is cut into pieces of that size."""
        if pytree.tree_structure((batch.args, batch.kwargs)) != pytree.tree_structure(
            (self._like.args, self._like.kwargs)
        ):
            raise self._wrong(number, "is nested differently from the example")
        for got, wanted in zip(batch.flat(), self._like.flat()):
            if isinstance(wanted, torch.Tensor) and getattr(got, "dtype", None) != wanted.dtype:
                raise self._wrong(
                    number,
                    f"has {getattr(got, 'dtype', type(got).__name__)} where the example has {wanted.dtype}",
                )
            if not isinstance(wanted, torch.Tensor) and (
                isinstance(got, torch.Tensor) or got != wanted
            ):
                raise self._wrong(
                    number, f"has {got!r} where export fixed the example's {wanted!r}"
                )
        pairs = list(zip(batch.tensors(), self._like.tensors()))
        if all(
            got.shape == wanted.shape or (self._dynamic and got.ndim == wanted.ndim)
            for got, wanted in pairs
        ):
            yield batch
        elif all(
            (1, *got.shape) == wanted.shape for got, wanted in pairs
        ):  # one item of a data set
            yield batch.map(lambda tensor: tensor[None])
        elif (
            all(
                got.ndim == wanted.ndim > 0 and got.shape[1:] == wanted.shape[1:]
                for got, wanted in pairs
            )
            and len(sizes := {(len(got), len(wanted)) for got, wanted in pairs}) == 1
        ):
            rows, size = sizes.pop()
            self.dropped += rows % size
            for start in range(0, rows - size + 1, size):
                part = slice(start, start + size)
                piece = batch.map(lambda tensor: tensor[part])  # noqa: B023
                yield Batch(
                    piece.args, piece.kwargs, batch.label[part] if np.ndim(batch.label) else None
                )
        else:
            got, wanted = next(pair for pair in pairs if pair[0].shape != pair[1].shape)
            raise self._wrong(
                number, f"has shape {list(got.shape)} where the example has {list(wanted.shape)}"
            )

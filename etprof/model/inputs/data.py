"""The user's calibration data and samples, as batches shaped like the example."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from etprof.errors import EtprofError, stage
from etprof.model.inputs.batch import Batch, as_tuple, leaves, to_numpy, to_tensor
from etprof.upstream import private

_LABEL = "#label"  # the key of a label that came with no name
# Keys that name a label, most likely first. Keys ending in "_label" or "_labels" also count.
_LABEL_KEYS = (
    _LABEL, "label", "labels", "target", "targets", "y", "y_true", "class", "cls",
    "label_id", "label_ids", "class_id", "class_idx", "class_index",
)  # fmt: skip


class _Mismatch(Exception):
    """A batch does not match the example. The message completes the sentence "batch 3 ..."."""


class Data:
    """Wraps any iterable of batches, and fits each batch to the example as it is read.

    `name` is the argument that the user passed it as. `names` are the model's parameter names, in
    order.
    """

    def __init__(
        self, name: str, source: Any, like: Batch, names: Sequence[str], dynamic: bool
    ) -> None:
        self._name = name
        self._stage = f"Reading {name}"
        if isinstance(source, torch.Tensor | np.ndarray | Mapping):
            source = [source]
        iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if isinstance(source, str | bytes) or not iterable:
            cause = f"it is a {type(source).__name__}"
            raise EtprofError(self._stage, cause, "pass an iterable of batches")
        self._source = source
        self._like = like
        self._signature = _Signature(like, names)
        self._dynamic = dynamic
        self._head: list[Batch] = []
        # An iterator can be read only once: `_head` caches its first batches, and `_rest` is the
        # remainder.
        self._rest = self._read() if isinstance(source, Iterator) else None
        self._spool: Any = None
        self._spooled = 0
        self.dropped = 0  # rows that did not fill a batch of the example's size
        self.keeps_all_rows = False  # whether such rows are repeated until they fill one
        self.continuing: set[int] = set()  # the numbers of the batches that have `continues` set

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how the batches read so far were interpreted."""
        notes = []
        if keys := self._signature.label_keys:
            notes.append(f"In {self._name}, {_quoted(keys)} was taken as the label.")
        if keys := self._signature.ignored_keys:
            notes.append(
                f"In {self._name}, keys that are neither inputs nor labels were ignored: "
                f"{_quoted(keys)}."
            )
        return notes

    @property
    def is_one_shot(self) -> bool:
        """Whether reading it a second time gives only the batches that `first` kept."""
        return bool(self._rest and not self._spool)

    @property
    def is_in_memory(self) -> bool:
        return type(self._source) in (list, tuple)

    def first(self, count: int) -> list[Batch]:
        """Return the first `count` batches, and cache them so that iterating still yields them."""
        batches = [batch.copy() for batch in itertools.islice(self, count)]
        if len(batches) > len(self._head):
            self._head = batches
        return batches

    def make_repeatable(self) -> None:
        """Copy a one-shot iterator to a temporary file, so that it can be read many times."""
        if self._rest and not self._spool:
            spool = tempfile.TemporaryFile()  # noqa: SIM115
            for batch in self:
                pickle.dump(batch.copy(), spool)
                self._spooled += 1
            self._spool = spool

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(self._batches()):
            yield replace(batch, continues=number in self.continuing)

    def _batches(self) -> Iterator[Batch]:
        if self._spool:
            self._spool.seek(0)
            return (pickle.load(self._spool) for _ in range(self._spooled))
        if self._rest:
            return itertools.chain(self._head, self._rest)
        return self._read()

    def _read(self) -> Iterator[Batch]:
        count = self.dropped = 0
        with stage(self._stage, "pass an iterable of batches, each shaped like the example input"):
            for number, item in enumerate(self._source):
                try:
                    batch = self._signature.bind(item).map(to_tensor, np.ndarray)
                    _check_types(batch, self._like)
                    pieces = self._resize(batch)
                except _Mismatch as mismatch:
                    advice = "pass batches shaped like the example"
                    raise EtprofError(self._stage, f"batch {number} {mismatch}", advice) from None
                count += len(pieces)
                yield from pieces
        if not count:
            cause = "it is empty, or was already used up"
            if self.dropped:
                cause = "no batch is as large as the example"
            advice = "pass at least one batch shaped like the example input"
            raise EtprofError(self._stage, cause, advice)

    def _resize(self, batch: Batch) -> list[Batch]:
        """Fit a batch to the example's batch size, splitting a larger batch into several."""
        tensors = zip(batch.tensors(), self._like.tensors())
        shapes = [(list(got.shape), list(wanted.shape)) for got, wanted in tensors]
        differing = [(got, wanted) for got, wanted in shapes if got != wanted]
        same_ranks = all(len(got) == len(wanted) for got, wanted in shapes)
        if not differing or (self._dynamic and same_ranks):
            return [batch]
        if all([1, *got] == wanted for got, wanted in shapes):  # one item of a data set
            return [batch.map(lambda tensor: tensor[None])]

        first_got, first_wanted = differing[0]
        rows, size = first_got[:1], first_wanted[:1]
        for got, wanted in shapes:
            only_rows_differ = got[:1] == rows and wanted == size + got[1:]
            if not (same_ranks and only_rows_differ):
                raise _Mismatch(f"has shape {first_got} where the example has {first_wanted}")
        return self._cut(batch, *rows, *size)

    def _cut(self, batch: Batch, rows: int, size: int) -> list[Batch]:
        pieces = []
        for start in range(0, rows - size + 1, size):
            cut = itemgetter(slice(start, start + size))
            label = cut(batch.label) if np.ndim(batch.label) else None
            pieces.append(replace(batch.map(cut), label=label))
        left_over = rows % size
        if left_over and self.keeps_all_rows:
            repeated = rows - left_over + torch.arange(size) % left_over
            # Without labels, since a repeated row would count twice in an accuracy.
            pieces.append(replace(batch.map(itemgetter(repeated)), label=None))
        else:
            self.dropped += left_over
        return pieces


class _Signature:
    """Splits a data item into positional and keyword arguments, in the same way as the example.

    An item may omit the example's non-tensor arguments, and may include a label.
    """

    def __init__(self, like: Batch, names: Sequence[str]) -> None:
        unnamed = [f"#{index}" for index in range(len(names), len(like.args))]
        self._positional = [*names, *unnamed][: len(like.args)]
        self._keywords = like.kwargs
        self._example = dict(zip(self._positional, like.args)) | like.kwargs
        self._needed = [
            name
            for name, value in self._example.items()
            if any(map(torch.is_tensor, leaves(value)))
        ]
        # The items of a tuple come in the order of the model's parameters.
        self._order = [name for name in names if name in self._example]
        self._order += [name for name in self._example if name not in names]
        self.label_keys: set[str] = set()
        self.ignored_keys: set[str] = set()

    def bind(self, item: Any) -> Batch:
        given = self._name_items(item)
        extra = {key for key in given if key not in self._example}
        label = None
        if key := _label_key(extra):
            label = _as_array(given[key])
            self.label_keys |= {key} - {_LABEL}
        self.ignored_keys |= extra - {key}
        values = self._example | given
        args = tuple(values[name] for name in self._positional)
        kwargs = {name: values[name] for name in self._keywords}
        return Batch(args, kwargs, label)

    def _name_items(self, item: Any) -> dict[str, Any]:
        if self._holds_inputs(item):
            return dict(item)
        items = as_tuple(item)
        if len(items) == 2 and self._holds_inputs(items[0]):
            return {**items[0], _LABEL: items[1]}

        # One item more than the example's tensors is a label, unless it is the next constant.
        has_constants = len(items) >= len(self._order) and all(
            name in self._needed or not torch.is_tensor(value)
            for name, value in zip(self._order, items)
        )
        order = [name for name in self._order if has_constants or name in self._needed]
        if len(items) - len(order) not in (0, 1):
            raise _Mismatch(
                f"has {len(items)} items, and the model takes {', '.join(self._needed)}"
            )
        return dict(zip([*order, _LABEL], items))

    def _holds_inputs(self, item: Any) -> bool:
        return isinstance(item, Mapping) and set(self._needed) <= set(item)


def _label_key(keys: set[str]) -> str | None:
    """Find the label's key by name. Values do not help, since an `id` is an integer too."""
    by_name = {str(key).lower(): key for key in keys}
    for name in _LABEL_KEYS:
        if name in by_name:
            return by_name[name]
    others = [key for name, key in by_name.items() if name.endswith(("_label", "_labels"))]
    return others[0] if len(others) == 1 else None


def _as_array(label: Any) -> np.ndarray | None:
    """Convert a label to an array, or return None if it is ragged, like a detector's boxes."""
    try:
        return np.array(to_numpy(label))
    except ValueError:
        return None


def _quoted(keys: set[str]) -> str:
    return ", ".join(sorted(map(repr, keys)))


def _check_types(batch: Batch, like: Batch) -> None:
    structure = private.pytree.tree_structure
    if structure((batch.args, batch.kwargs)) != structure((like.args, like.kwargs)):
        raise _Mismatch("is nested differently from the example")
    for got, wanted in zip(batch.flat(), like.flat()):
        if torch.is_tensor(wanted):
            dtype = getattr(got, "dtype", type(got).__name__)
            if dtype != wanted.dtype:
                raise _Mismatch(f"has {dtype} where the example has {wanted.dtype}")
        elif torch.is_tensor(got) or got != wanted:
            raise _Mismatch(f"has {got!r} where export fixed the example's {wanted!r}")

"""Only upstream/ patches other packages or uses their private names, and it says when one moves."""

import ast
from pathlib import Path

import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof.upstream import hooks, private, xnnpack

PACKAGE = Path(etprof.__file__).parent
# The worker runs on devices that do not have etprof, so it cannot import upstream/.
EXEMPT = (PACKAGE / "upstream", PACKAGE / "devices" / "worker.py")
# Documented names of Python and IPython.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_exit", "_repr_mimebundle_"}


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            yield node.attr


def names_used_by(node):
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom):
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.keyword) and node.arg:
        return [node.arg]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
        return [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
    return []


def patches_and_private_names(source):
    tree = ast.parse(source)
    used = {name for node in ast.walk(tree) for name in names_used_by(node)}
    underscored = {name for name in used if name.startswith("_") and not name.startswith("__")}
    return (underscored - set(names_defined_in(tree)) - PUBLIC) | (used & {"mock"})


def test_no_other_floor_patches_a_package_or_uses_its_private_names():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        names = patches_and_private_names(path.read_text("utf-8"))
        if names and not any(map(path.is_relative_to, EXEMPT)):
            found[str(path.relative_to(PACKAGE))] = names
    assert found == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from unittest import mock", "mock"),
        ("from torch._ops import OpOverload", "_ops"),
        ("import torch.utils._pytree", "_pytree"),
        ("node.target._schema", "_schema"),
        ("hasattr(target, '_schema')", "_schema"),
        ("Config(_check_ir_validity=False)", "_check_ir_validity"),
    ],
)
def test_each_way_to_use_a_private_name_is_noticed(source, name):
    assert patches_and_private_names(source) == {name}


def test_a_moved_name_is_an_error_that_names_it_and_doctor_fails(monkeypatch):
    monkeypatch.setitem(private.PATHS, "moved", "torch._ops:Moved")
    with pytest.raises(etprof.EtprofError, match=r"torch\._ops:Moved"):
        private.moved()
    check = next(check for check in etprof.doctor() if check.name == "private names")
    assert check.status == "FAILED" and "torch._ops:Moved" in check.detail


def test_a_lowering_fails_clearly_without_a_patch_that_it_needs(monkeypatch):
    monkeypatch.setattr(hooks, "IS_IMPURE", "torch.fx:Node.moved")
    with pytest.raises(etprof.EtprofError, match=r"torch\.fx:Node\.moved"):
        etprof.generate_etrecord(nn.Linear(2, 2), randn(1, 2), recipe="int8")


def test_a_moved_refusal_hook_costs_only_the_reasons(monkeypatch):
    def profile():
        return etprof.profile(model, randn(1, 4), runs=1)

    model = Lambda(lambda m, x: torch.add(m.linear(x), x, alpha=2), linear=nn.Linear(4, 4))
    whole = profile()
    monkeypatch.setattr(xnnpack, "REFUSE_NODE", "torch.fx:Node.moved")
    without = profile()
    assert whole.measurement.links.refusals and not without.measurement.links.refusals
    assert list(without.layers["backend"]) == list(whole.layers["backend"])

"""`etprof.profile?` is enough: each public function explains itself."""

import inspect

import pytest

import etprof

PUBLIC = {
    name: getattr(etprof, name) for name in etprof.__all__ if name != "load_ipython_extension"
}


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_every_parameter_is_explained_and_typed_and_there_is_an_example(name):
    text = PUBLIC[name].__doc__
    assert f"etprof.{name}(" in text
    for parameter in inspect.signature(PUBLIC[name]).parameters.values():
        assert f"{parameter.name}:" in text or f"`{parameter.name}`" in text, parameter.name
        assert parameter.annotation is not parameter.empty and "Any" not in str(parameter)

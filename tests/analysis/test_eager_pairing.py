from etprof.analysis.attribution import pytorch_ops
from etprof.records.graph import Call


def calls(module, *ops):
    return [Call(f"{module}:{op}#{number}", module, op, "") for number, op in enumerate(ops)]


def test_eager_operators_pair_within_their_module_and_through_its_other_name():
    expected = calls("layer1", "add") + calls("layer10", "add") + calls("alias", "add")
    seen = [
        ("layer10", "aten::add_"),
        ("layer1", "aten::add"),
        ("layer1", "aten::item"),
        ("layer1", "aten::add"),
    ]
    assert pytorch_ops.match(seen, expected, {"alias": "layer1"}) == [
        "layer10:add#0",
        "layer1:add#0",
        "",
        "alias:add#0",
    ]


def test_an_eager_operator_that_could_be_either_call_is_paired_with_neither():
    assert pytorch_ops.match([("", "aten::mul")], calls("", "mul", "mul"), {}) == [""]
    assert pytorch_ops.match(
        [("", "aten::sin"), ("", "aten::mul")], calls("", "mul", "sin", "mul"), {}
    ) == [
        ":sin#1",
        ":mul#2",
    ]

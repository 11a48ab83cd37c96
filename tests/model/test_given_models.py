"""Models as people have them: exported, quantized, compiled or lowered with their own passes."""

import copy

import numpy as np
import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof.model import export, inputs
from etprof.views import verdict

IMAGE, ROWS = randn(1, 3, 8, 8), randn(4, 64)


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 4, 3)
    return nn.Sequential(*layers).eval()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)).eval()


def xnnpack_quantizer(**options):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, **options)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def convert(model, quantizer):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(
        torch.export.export(model, (IMAGE,)).module(check_guards=False), quantizer
    )
    prepared(IMAGE)
    return convert_pt2e(prepared)


def sqnr_db(reference, actual):
    ratio = reference.square().sum() / (reference - actual).square().sum()
    return 10 * ratio.log10().item()


def layers_of(profile):
    return profile.layers.query("kind == 'layer'").set_index("layer")


def has_note(profile, words):
    return any(words in note for note in profile.notes)


@pytest.fixture(scope="module")
def converted():
    return convert(cnn(), xnnpack_quantizer())


def test_a_converted_model_has_the_layers_and_errors_of_its_float_model(converted):
    profile = etprof.profile(converted, IMAGE, reference=cnn(), runs=1)
    layers = layers_of(profile)
    assert layers.loc["0:conv2d#0", "fused"] == ("1:batch_norm#0", "2:relu#0")
    assert layers.loc["0:conv2d#0", "sqnr_db"] > 30
    expected = sqnr_db(cnn()(IMAGE), converted(IMAGE))  # which rounds a few values the other way
    assert layers.loc["4:conv2d#0", "sqnr_db"] == pytest.approx(expected, abs=1.5)
    assert profile.recipe.base == "int8"
    assert not has_note(profile, "own reference")
    assert not has_note(profile, "train mode")
    with pytest.raises(NotImplementedError):
        converted.eval()  # as before


def test_a_converted_model_is_not_quantized_again_and_is_its_own_reference(converted):
    profile = etprof.profile(converted, IMAGE, recipe="int8-per-tensor", runs=1)
    assert profile.recipe.base == "int8"
    assert has_note(profile, "int8-per-tensor changed nothing")
    assert has_note(profile, "own reference")
    assert "the same int8 model in PyTorch eager" in str(profile)
    assert "float model" not in verdict.closeness(profile)
    assert layers_of(profile)["backend_sqnr_db"].min() > 55  # rounding alone would give 45
    with pytest.raises(etprof.EtprofError, match="already quantized"):
        etprof.sensitivity(converted, IMAGE, runs=1)


def test_a_graph_exported_in_train_mode_is_profiled_in_eval_mode():
    module = torch.export.export(cnn().train(), (IMAGE,)).module()
    code = module.code
    profile = etprof.profile(module, IMAGE, runs=1)
    _, actual = profile.tensors("4:conv2d#0")
    np.testing.assert_allclose(actual, cnn()(IMAGE).detach(), atol=1e-5)
    assert layers_of(profile).loc["4:conv2d#0", "torch_ms"] > 0
    assert has_note(profile, "train mode")
    assert not has_note(profile, "keeps state")
    assert module.code == code


def prepare_for_qat(model, example):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

    module = torch.export.export(model.train(), (example,)).module()
    prepared = prepare_qat_pt2e(module, xnnpack_quantizer(is_qat=True))
    prepared(example)
    return prepared


def test_a_model_in_the_middle_of_qat_is_converted_in_a_copy():
    prepared = prepare_for_qat(mlp(), ROWS)
    before = copy.deepcopy(prepared.state_dict())
    profile = etprof.profile(prepared, ROWS, reference=mlp(), runs=1)
    torch.testing.assert_close(prepared.state_dict(), before, rtol=0, atol=0)
    assert has_note(profile, "a copy was converted")
    expected = sqnr_db(mlp()(ROWS), prepared(ROWS))
    assert layers_of(profile).loc["2:linear#0", "sqnr_db"] == pytest.approx(expected, abs=1.5)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_qat_model_with_a_batch_norm_is_compared_after_the_norm():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    model, images = cnn().train(), randn(32, 3, 8, 8)
    for _ in range(100):
        model(images)  # so that the running statistics are the batch's
    converted = convert_pt2e(prepare_for_qat(model, images))
    layers = layers_of(etprof.profile(converted, images, reference=model, runs=1))
    assert layers.loc["0:conv2d#0", "fused"] == ("1:batch_norm#0", "2:relu#0")
    assert layers.loc[["0:conv2d#0", "4:conv2d#0"], "sqnr_db"].min() > 25


def test_a_model_from_torchaos_quantize_has_each_layers_error():
    from torchao import quantization as ao

    model = nn.Sequential(nn.Embedding(8, 64), *mlp()).eval()
    ids, quantized = torch.tensor([[1, 2, 3]]), copy.deepcopy(model)
    ao.quantize_(quantized, ao.IntxWeightOnlyConfig(), lambda _, name: name == "0")
    int4 = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(quantized, int4, lambda _, name: name == "3")

    layers = layers_of(etprof.profile(quantized, ids, reference=model, runs=1))
    assert list(layers.index) == ["0:embedding#0", "1:linear#0", "2:gelu#0", "3:linear#0"]
    own = layers["local_sqnr_db"]
    assert own["0:embedding#0"] == pytest.approx(sqnr_db(model[0](ids), quantized[0](ids)), abs=0.5)
    assert own["1:linear#0"] > 100
    hidden = quantized[:3](ids)
    assert own["3:linear#0"] == pytest.approx(
        sqnr_db(model[3](hidden), quantized[3](hidden)), abs=0.5
    )


def test_a_reference_with_other_layers_gives_only_the_outputs_error():
    model = mlp()
    profile = etprof.profile(model[0], ROWS, reference=model[:2], runs=1)
    expected = sqnr_db(model[:2](ROWS), model[0](ROWS))
    assert profile.summary["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert profile.layers["sqnr_db"].isna().all()
    assert has_note(profile, "no per-layer errors")


def test_a_model_quantized_for_an_npu_has_each_layers_error():
    pytest.importorskip("tosa_reference_model")
    from executorch.backends.arm import quantizer as arm
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    quantizer = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u55-128"))
    model = convert(cnn(), quantizer.set_global(arm.get_symmetric_quantization_config()))
    profile = etprof.profile(model, IMAGE, backend="ethos-u55-128", reference=cnn(), runs=1)
    layers = layers_of(profile).loc[["0:conv2d#0", "4:conv2d#0"]]
    assert (layers["et_cycles"] > 0).all()
    expected = sqnr_db(cnn()(IMAGE), model(IMAGE))
    assert layers.loc["4:conv2d#0", "sqnr_db"] == pytest.approx(expected, abs=1)


def gelu_to_silu(module):
    """Its new nodes have no history, as in most passes that are written in a hurry."""
    from executorch.exir.dialects._ops import ops
    from executorch.exir.pass_base import ExportPass

    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=ops.edge.aten.gelu.default):
        with graph.inserting_before(node):
            gate = graph.call_function(ops.edge.aten.sigmoid.default, node.args)
            silu = graph.call_function(ops.edge.aten.mul.Tensor, (*node.args, gate))
        node.replace_all_uses_with(silu)
        graph.erase_node(node)
    return ExportPass()(module)


def test_a_pass_is_charged_to_the_layer_that_it_changed_and_saved_by_name(tmp_path):
    model = mlp()
    profile = etprof.profile(model, ROWS, recipe=etprof.Recipe(passes=[gelu_to_silu]), runs=1)
    layers, hidden = layers_of(profile), model[0](ROWS)
    expected = sqnr_db(model[1](hidden), nn.functional.silu(hidden))
    assert layers.loc["1:gelu#0", "local_sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert layers.loc["2:linear#0", "local_sqnr_db"] > 100
    assert layers["backend_sqnr_db"].min() > 100

    profile.save(tmp_path / "profile.json")
    saved = etprof.load(tmp_path / "profile.json").recipe
    assert saved.passes == ("gelu_to_silu",)
    with pytest.raises(etprof.EtprofError, match="only the name 'gelu_to_silu'"):
        etprof.profile(model, ROWS, recipe=saved)

    files = profile.artifacts
    given = {"etrecord": files.etrecord, "reference": model, "recipe": profile.recipe}
    again = layers_of(etprof.profile(files.pte, ROWS, **given, runs=1))
    assert again["sqnr_db"].to_dict() == pytest.approx(layers["sqnr_db"].to_dict())


def test_a_pass_that_fails_is_named():
    def broken(module):
        raise KeyError("no such node")

    with pytest.raises(etprof.EtprofError, match=r"(?s)recipe's passes.*broken.*no such node"):
        etprof.profile(nn.ReLU(), ROWS, recipe=etprof.Recipe(passes=broken))


def test_a_model_that_exports_only_strictly_is_profiled_with_a_note():
    model = Lambda(lambda m, x: m.head(torch.from_numpy(np.tanh(x.numpy()))), head=nn.Linear(64, 2))
    profile = etprof.profile(model, ROWS, runs=1)
    assert layers_of(profile).loc["head:linear#0", "sqnr_db"] > 100
    assert has_note(profile, "strict=True")


@pytest.mark.slow
def test_the_cache_wrapper_of_transformers_is_profiled():
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=8)
    example = {"input_ids": torch.tensor([[1, 2]]), "cache_position": torch.tensor([0, 1])}
    profile = etprof.profile(wrapper, kwargs=example, runs=1)
    assert has_note(profile, "strict=True")
    assert layers_of(profile).loc["model.lm_head:linear#0", "sqnr_db"] > 100


def never(graph, example):
    raise AssertionError("the model was compiled")


def test_a_compiled_model_is_profiled_as_the_module_inside_it():
    model = mlp()
    model[0] = inner = torch.compile(model[0], backend=never)
    model[2].compile(backend=never)
    model[1].forward = torch.compile(model[1].forward, backend=never)
    compiled = torch.compile(model, backend=never)

    profile = etprof.profile(compiled, ROWS, runs=1)
    layers = layers_of(profile)
    assert list(layers.index) == ["0:linear#0", "1:gelu#0", "2:linear#0"]
    assert (layers["torch_ms"] > 0).all()
    assert has_note(profile, "torch.compile")
    assert model[0] is inner
    assert model[2]._compiled_call_impl is not None


def test_a_hook_on_a_compiled_model_still_counts():
    model = torch.compile(nn.ReLU(), backend=never)
    model.register_forward_hook(lambda module, args, output: output + 1)
    with export.subject(model, inputs.example(ROWS, None)) as subject:
        ((_, output),) = subject.outputs(subject.example)
    assert torch.equal(output, ROWS.relu() + 1)


def test_flipped_arrays_ids_and_one_hot_labels_are_read_for_what_they_are():
    """The model returns its input, so a row's top class is where its largest value is."""
    flipped = np.eye(4, dtype=np.float32)[::-1]
    one_hot = np.eye(4)[[3, 2, 1, 3]]  # the last is wrong
    samples = [{"input": flipped, "id": torch.tensor([3, 2, 1, 0]), "target": one_hot}]
    data = {"calibration": [flipped], "samples": samples}
    profile = etprof.profile(nn.ReLU(), flipped, recipe="int8", **data, runs=1)
    assert profile.outputs["top1_accuracy"].item() == 0.75
    assert has_note(profile, "'target' was taken as the label")
    assert has_note(profile, "were ignored: 'id'")


def test_a_manager_with_two_weight_files_runs_with_both(tmp_path):
    from executorch import exir

    model = mlp()
    config = exir.ExecutorchBackendConfig(external_constants=lambda node: node.name[:3])
    manager = exir.to_edge(torch.export.export(model, (ROWS,))).to_executorch(config)
    manager.write_tensor_data_to_file(tmp_path)
    parts = list(tmp_path.glob("*.ptd"))
    assert len(parts) == 2

    profile = etprof.profile(manager, ROWS, reference=model, runs=1)
    assert profile.summary["sqnr_db"] > 100
    assert etprof.profile(profile.artifacts.pte, ROWS, ptd=parts, runs=1).summary["et_ms"] > 0

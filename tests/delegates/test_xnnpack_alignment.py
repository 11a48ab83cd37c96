from hypothesis import given
from hypothesis import strategies as st

from etprof.delegates.xnnpack import alignment, names
from etprof.delegates.xnnpack import blob as xnnpack
from etprof.records.program import DelegateNode


def nodes(*kinds):
    return [
        DelegateNode(kind.rstrip("+"), handle, clamps=kind.endswith("+"))
        for handle, kind in enumerate(kinds)
    ]


def candidates(kernels, graph):
    found = alignment.align(kernels, graph)
    return found and found.candidates


def test_every_kind_of_node_has_kernel_names():
    assert {*xnnpack.KINDS.values(), names.APPENDED} == set(names.KERNELS)


def test_a_clamp_splits_off_an_add_and_fuses_into_a_convolution():
    kernels = [
        "Fully Connected (NC, F32) GEMM #1",
        "Add (ND) #1",
        "Clamp (NC) #1",
        "Invalid Unary Op #1",
    ]
    assert candidates(kernels, nodes("Conv2d", "Clamp", "Add+", "Gelu")) == [
        {0},
        {2},
        {2},
        {3},
    ]


def test_a_kernel_that_could_be_either_of_two_nodes_gets_both():
    assert candidates(["Static Reshape (NC) #1"], nodes("StaticReshape", "StaticReshape")) == [
        {0, 1}
    ]


def test_an_unknown_name_is_placed_by_its_neighbours_and_a_stray_kernel_is_not():
    kernels = ["Add (ND) #1", "Novel (NC) #1", "Softmax (NC) #1"]
    assert candidates(kernels, nodes("Add", "Tanh", "Softmax")) == [{0}, {1}, {2}]
    assert candidates(kernels, nodes("Add", "Softmax")) == [{0}, {None}, {1}]


def test_a_lookup_table_stands_for_its_whole_run_of_elementwise_nodes():
    graph = nodes("Conv2d", "Convert", "Sigmoid", "Convert", "Multiply") * 3
    convolution = "Convolution (NHWC, F32) IGEMM #1"
    assert alignment.fits([convolution, "Invalid Unary Op #1"] * 3, graph)
    assert not alignment.fits([convolution, "Sigmoid (NC) #1"] * 3, graph)


def test_packing_belongs_to_the_matrix_kernel_that_follows():
    kernels = ["Pack LH (X32) #1", "Fully Connected (NC, PF32) GEMM #1"] * 2
    graph = nodes("FullyConnected", "Clamp", "FullyConnected")
    assert candidates(kernels, graph) == [{0}, {0}, {2}, {2}] and alignment.fits(kernels, graph)


def test_a_missing_matrix_kernel_means_another_graph():
    assert candidates(["Convolution (NHWC, F32) IGEMM #1"], nodes("Conv2d", "Conv2d")) is None


@given(st.data())
def test_the_true_node_is_always_among_the_candidates(data):
    """Kernels are generated from a graph by what XNNPACK does, so the answer is known."""
    kinds = data.draw(
        st.lists(st.sampled_from([*xnnpack.KINDS.values(), "Add+", "Conv2d+"]), max_size=40)
    )
    graph, kernels, truth = nodes(*kinds), [], []
    for index, node in enumerate(graph):
        if node.kind in ("Clamp", "Convert", "StaticReshape") and data.draw(st.booleans()):
            continue
        families = [data.draw(st.sampled_from(names.KERNELS[node.kind]))]
        if node.clamps and data.draw(st.booleans()):
            families.append("clamp")
        kernels += [f"{name.title()} (NC) #1" for name in families]
        truth += [index] * len(families)
    assert alignment.fits(kernels, graph)
    for index, choices in zip(truth, candidates(kernels, graph), strict=True):
        assert index in choices
        assert choices == {index} or graph[index].kind not in names.MATRIX

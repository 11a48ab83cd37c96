"""What etprof patches in the Vulkan backend."""

_BACKEND = "executorch.backends.vulkan"
_SUPPORT = f"{_BACKEND}.partitioner.vulkan_partitioner:VulkanSupportedOperators"

IS_SUPPORTED = f"{_SUPPORT}.is_node_supported"  # to keep a layer out of the delegate
REFUSE_NODE = f"{_SUPPORT}.log_skip"  # gives the reason for a refusal

# The backend's own map from operators to debug handles is incomplete, so etprof adds to it.
PREPROCESS = f"{_BACKEND}.vulkan_preprocess:VulkanBackend.preprocess"
BUILD_GRAPH = f"{_BACKEND}.serialization.vulkan_graph_builder:VkGraphBuilder.build_graph"

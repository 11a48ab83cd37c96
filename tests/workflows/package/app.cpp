// The smallest app: app MODEL.pte CALLS.txt OUTPUT.bin
// CALLS.txt has, for each input of each call, its sizes and the path of its bytes. The first output
// of every call is appended to OUTPUT.bin.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <deque>
#include <fstream>

using namespace executorch::extension;

int main(int, char** words) {
  Module module(words[1]);
  if (module.load_method("forward") != executorch::runtime::Error::Ok) return 2;
  const auto meta = module.method_meta("forward").get();
  std::ifstream calls(words[2]);
  std::ofstream results(words[3], std::ios::binary);

  while (calls >> std::ws && !calls.eof()) {
    std::deque<std::string> buffers;
    std::vector<TensorPtr> tensors;
    std::vector<executorch::runtime::EValue> inputs;
    for (size_t index = 0; index < meta.num_inputs(); ++index) {
      const auto info = meta.input_tensor_meta(index).get();
      std::vector<int32_t> sizes(info.sizes().size());
      for (auto& size : sizes) calls >> size;
      std::string path;
      calls >> path;
      std::ifstream file(path, std::ios::binary);
      buffers.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
      tensors.push_back(make_tensor_ptr(sizes, buffers.back().data(),
                                        {info.dim_order().begin(), info.dim_order().end()}, {},
                                        info.scalar_type()));
      inputs.emplace_back(*tensors.back());
    }
    const auto outputs = module.forward(inputs);
    if (!outputs.ok()) return 3;
    const auto& output = outputs->at(0).toTensor();
    results.write(output.const_data_ptr<char>(), output.nbytes());
  }
}

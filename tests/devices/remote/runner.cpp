// A native runner on the wheel's C++ API, with the flags, files, log lines and fixed memory pools of
// ExecuTorch's executor_runner (examples/portable/executor_runner/executor_runner.cpp).
#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/platform.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>
#include <sstream>

using namespace executorch::extension;
using executorch::runtime::EValue;
using executorch::runtime::MemoryAllocator;
using executorch::runtime::Tag;

// The build's options. conftest.py links them in, so that this file is compiled only once.
extern bool has_tracer;  // without it there is no --etdump_path
// "stderr"; "logcat", as with the android preset; or "nowhere", as in a plain Release build.
extern const char* logs_to;

static uint8_t method_allocator_pool[4 * 1024 * 1024];
static uint8_t temp_allocator_pool[1024 * 1024];

// The wheel has this class in a library, and no header for it.
namespace executorch::extension::threadpool {
struct ThreadPool {
  bool _unsafe_reset_threadpool(unsigned threads);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

[[noreturn]] static void fail(const std::string& message) {
  ET_LOG(Fatal, "%s", message.c_str());
  std::abort();
}

// The stand-in for logcat reads the file in $DEVICE_LOG.
static void log_to_logcat(et_timestamp_t, et_pal_log_level_t level, const char*, const char*,
                          size_t, const char* message, size_t) {
  std::ofstream(std::getenv("DEVICE_LOG"), std::ios::app)
      << getpid() << " " << char(level) << "/ExecuTorch: " << message << "\n";
}

static void choose_log() {
  using executorch::runtime::PalImpl;
  if (logs_to == std::string("logcat")) {
    register_pal(PalImpl::create(log_to_logcat, __FILE__));
  } else if (logs_to == std::string("nowhere")) {
    register_pal(PalImpl::create([](auto...) {}, __FILE__));
  }
}

static std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("Failed to open input file: " + path);
  return {std::istreambuf_iterator<char>(file), {}};
}

static void write_file(const std::string& path, const void* data, size_t size) {
  std::ofstream(path, std::ios::binary).write(static_cast<const char*>(data), size);
}

int main(int count, char** words) {
  choose_log();
  std::map<std::string, std::string> flags = {
      {"model_path", "model.pte"}, {"data_path", ""},     {"method_name", "forward"},
      {"inputs", ""},              {"output_file", ""},   {"print_output", "summary"},
      {"num_executions", "1"},     {"cpu_threads", "-1"},
  };
  if (has_tracer) flags["etdump_path"] = "model.etdump";
  for (int index = 1; index < count; index += 2) {
    const std::string name = words[index] + 2;
    if (name == "help") {
      for (const auto& flag : flags) std::printf("    -%s\n", flag.first.c_str());
      return 1;
    }
    if (!flags.count(name)) {
      std::fprintf(stderr, "ERROR: unknown command line flag '%s'\n", name.c_str());
      return 1;
    }
    flags[name] = words[index + 1];
  }
  if (const int threads = std::stoi(flags["cpu_threads"]); threads > 0) {
    threadpool::get_threadpool()->_unsafe_reset_threadpool(threads);
  }

  std::unique_ptr<executorch::etdump::ETDumpGen> owned;
  if (has_tracer) owned = std::make_unique<executorch::etdump::ETDumpGen>();
  auto* tracer = owned.get();
  std::vector<std::string> weights;
  if (!flags["data_path"].empty()) weights.push_back(flags["data_path"]);
  Module module(flags["model_path"], weights, Module::LoadMode::File, std::move(owned),
                std::make_unique<MemoryAllocator>(sizeof method_allocator_pool, method_allocator_pool),
                std::make_unique<MemoryAllocator>(sizeof temp_allocator_pool, temp_allocator_pool));
  const std::string name = flags["method_name"];
  const auto loaded = module.load_method(name);
  ET_CHECK_MSG(loaded == executorch::runtime::Error::Ok,
               "Loading of method %s failed with status 0x%x", name.c_str(), unsigned(loaded));

  std::vector<std::string> contents;
  std::stringstream paths(flags["inputs"]);
  for (std::string path; std::getline(paths, path, ',');) contents.push_back(read_file(path));
  const auto meta = module.method_meta(name).get();
  if (contents.size() != meta.num_inputs()) fail("Wrong number of inputs");

  const int runs = std::stoi(flags["num_executions"]);
  for (int run = 1; run <= runs; ++run) {
    std::vector<std::string> buffers = contents;  // anew, since a program may write to them
    std::vector<TensorPtr> tensors;
    std::vector<EValue> inputs;
    for (size_t index = 0; index < buffers.size(); ++index) {
      void* data = buffers[index].data();
      const Tag tag = meta.input_tag(index).get();
      if (tag == Tag::Tensor) {
        const auto info = meta.input_tensor_meta(index).get();
        if (info.nbytes() != buffers[index].size()) fail("Input size mismatch");
        tensors.push_back(make_tensor_ptr({info.sizes().begin(), info.sizes().end()}, data,
                                          {info.dim_order().begin(), info.dim_order().end()}, {},
                                          info.scalar_type()));
        inputs.emplace_back(*tensors.back());
      } else if (tag == Tag::Int) {
        inputs.emplace_back(*static_cast<int64_t*>(data));
      } else if (tag == Tag::Double) {
        inputs.emplace_back(*static_cast<double*>(data));
      } else if (tag == Tag::Bool) {
        inputs.emplace_back(*static_cast<bool*>(data));
      } else {
        inputs.emplace_back();
      }
    }
    const auto start = std::chrono::steady_clock::now();
    const auto outputs = module.execute(name, inputs);
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    ET_CHECK_MSG(outputs.ok(), "Execution of method %s failed with status 0x%x", name.c_str(),
                 unsigned(outputs.error()));
    ET_LOG(Info, "Iteration %d of %d: %f ms", run, runs, took.count());

    for (size_t index = 0; run == runs && index < outputs->size(); ++index) {
      if (flags["output_file"].empty() || !outputs->at(index).isTensor()) continue;
      const auto& tensor = outputs->at(index).toTensor();
      const std::string path = flags["output_file"] + "-" + std::to_string(index) + ".bin";
      write_file(path, tensor.const_data_ptr(), tensor.nbytes());
    }
  }
  if (tracer) {
    const auto dump = tracer->get_etdump_data();
    write_file(flags["etdump_path"], dump.buf, dump.size);
  }
}

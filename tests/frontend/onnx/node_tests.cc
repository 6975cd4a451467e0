// Runs the ONNX project's operator tests through the importer, and then through both the reference
// and the CPU kernels. A test is a folder with model.onnx and test_data_set_0/{input,output}_N.pb.
// One that the importer refuses is skipped, with its reason; one that gives a wrong value fails.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "frontend/onnx/convert.h"
#include "frontend/onnx/proto_file.h"
#include "runtime/cpu/backend.h"
#include "tests/frontend/onnx/run_graph.h"

namespace partita::frontend {
namespace {

namespace fs = std::filesystem;

std::vector<OnnxTensor> ReadTensors(const fs::path& test, const std::string& kind) {
  std::vector<OnnxTensor> tensors;
  while (true) {
    const fs::path path = test / "test_data_set_0" / fmt::format("{}_{}.pb", kind, tensors.size());
    std::ifstream file(path, std::ios::binary);
    if (!file) return tensors;
    onnx::TensorProto proto;
    PARTITA_CHECK(proto.ParseFromIstream(&file));
    tensors.push_back(TensorFromProto(proto, path));
  }
}

// The tests pass axes, shapes and other settings as inputs, where exporters write constants. Each
// level binds more inputs, and a test uses the first that imports, so that the kernels see the
// most.
enum class Binding : uint8_t { kNothing, kIntegerArguments, kArguments, kEverything };

Model Import(OnnxModel source, const std::vector<OnnxTensor>& inputs, Binding binding) {
  const std::vector<DeclaredInput> declared = std::exchange(source.inputs, {});
  source.input_types.clear();
  source.listed_parameters.emplace();
  std::vector<Shape> shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    OnnxTensor tensor = inputs[i];
    const StoredArray& stored = tensor.stored;
    const Binding needed = i == 0                  ? Binding::kEverything
                           : IsFloat(stored.dtype) ? Binding::kArguments
                                                   : Binding::kIntegerArguments;
    if (binding >= needed || NumElements(stored.shape) == 0) {
      tensor.stored.name = declared.at(i).name;
      source.graph.initializers.push_back(tensor);
    } else {
      source.inputs.push_back(declared.at(i));
      source.input_types.push_back(GraphTypeOf(stored.dtype));
      shapes.push_back(stored.shape);
    }
  }
  return ConvertOnnx(source, shapes, {});
}

Model ImportWithFewestConstants(const OnnxModel& source, const std::vector<OnnxTensor>& inputs) {
  for (const Binding binding :
       {Binding::kNothing, Binding::kIntegerArguments, Binding::kArguments}) {
    try {
      return Import(source, inputs, binding);
    } catch (const InputError&) {
      continue;
    }
  }
  return Import(source, inputs, Binding::kEverything);
}

// With the tolerances of ONNX's own runner, after rounding to the test's type.
void RequireClose(const Array& result, const Array& expected, std::string_view where) {
  if (result.shape() != expected.shape() || result.dtype() != GraphTypeOf(expected.dtype())) {
    throw std::runtime_error(fmt::format("{} is {}, not {}", where,
                                         ToString(TensorType{result.dtype(), result.shape()}),
                                         ToString(TensorType{expected.dtype(), expected.shape()})));
  }
  const std::vector<double> got = result.CastTo(expected.dtype()).ToDoubles();
  const std::vector<double> wanted = expected.ToDoubles();
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    if (IsFloat(expected.dtype()) && std::isfinite(wanted[i]) &&
        std::abs(got[i] - wanted[i]) <= 1e-7 + 1e-3 * std::abs(wanted[i])) {
      continue;
    }
    throw std::runtime_error(fmt::format("{}[{}] is {}, not {}", where, i, got[i], wanted[i]));
  }
}

// Gives the reason for a refusal. Throws if the test fails.
std::optional<std::string> Run(const fs::path& test, Backend& cpu) {
  Model model;
  std::map<std::string, Array> inputs;
  try {
    const OnnxModel source = ReadOnnxModel(test / "model.onnx");
    const std::vector<OnnxTensor> tensors = ReadTensors(test, "input");
    for (size_t i = 0; i < tensors.size(); ++i) inputs[source.inputs[i].name] = *tensors[i].values;
    model = ImportWithFewestConstants(source, tensors);
  } catch (const InputError& error) {
    return error.what();
  }
  if (!model.graph.TensorsOfKind(TensorKind::kRandomKey).empty()) {
    return model.path + ": it expects NumPy's random numbers";
  }
  const std::vector<OnnxTensor> expected = ReadTensors(test, "output");
  PARTITA_CHECK(expected.size() == model.graph.outputs.size());
  const auto leaves = [&](const Tensor& leaf) {
    if (leaf.kind == TensorKind::kInput) return inputs.at(leaf.name);
    return model.weights(leaf.name, Shard::Whole(leaf.shape));
  };
  for (Backend* backend : {static_cast<Backend*>(nullptr), &cpu}) {
    const std::vector<Array> values = RunGraph(model.graph, leaves, backend);
    for (size_t i = 0; i < expected.size(); ++i) {
      RequireClose(values[model.graph.outputs[i]], *expected[i].values,
                   fmt::format("{} output {}", backend == nullptr ? "reference" : "CPU", i));
    }
  }
  return std::nullopt;
}

int RunAll(const fs::path& folder) {
  std::set<fs::path> tests;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().filename() == "model.onnx") tests.insert(entry.path().parent_path());
  }
  const std::unique_ptr<Backend> cpu = MakeCpuBackend(1);
  int failed = 0;
  int skipped = 0;
  for (const fs::path& test : tests) {
    try {
      if (const std::optional<std::string> reason = Run(test, *cpu)) {
        fmt::println("skipped {}", *reason);
        ++skipped;
      }
    } catch (const std::exception& error) {
      fmt::println("FAILED {}: {}", test.filename().string(), error.what());
      ++failed;
    }
  }
  const int passed = std::ssize(tests) - failed - skipped;
  fmt::println("{} passed, {} failed, {} skipped", passed, failed, skipped);
  return failed == 0 && passed > 0 ? 0 : 1;
}

}  // namespace
}  // namespace partita::frontend

int main(int argc, char** argv) {
  if (argc != 2 || !std::filesystem::is_directory(argv[1])) {
    fmt::println(stderr, "usage: node_tests FOLDER");
    return 2;
  }
  return partita::frontend::RunAll(argv[1]);
}

#include "runtime/reference/backend.h"

#include <cstring>
#include <string>
#include <vector>

#include "graph/array.h"
#include "graph/strided_copy.h"
#include "ops_info/op_info.h"
#include "runtime/cpu/host_backend.h"
#include "runtime/cpu/make_kernel.h"

namespace partita {
namespace {

using cpu::Inputs;
using cpu::MakeKernel;
using cpu::Outputs;

class ReferenceBackend final : public HostBackend {
 public:
  std::string Description() const override { return "CPU, reference evaluation"; }

  std::unique_ptr<Kernel> Prepare(const Call& call) override {
    InfoOf(call.op);  // Refuses an unknown operator now, and not in the first step.
    return MakeKernel([call](Inputs inputs, Outputs outputs) {
      // Every input is copied before any output is written, as the two may share a buffer.
      std::vector<Array> arrays;
      arrays.reserve(inputs.size());
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Array& array = arrays.emplace_back(call.inputs[i].dtype, call.inputs[i].shape);
        std::memcpy(array.data(), inputs[i], array.bytes());
      }
      const std::vector<Array> results = EvaluateReference(call, arrays);
      for (size_t i = 0; i < outputs.size(); ++i) {
        std::memcpy(outputs[i], results[i].data(), results[i].bytes());
      }
    });
  }

  std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype) override {
    return MakeKernel([copy, dtype](Inputs inputs, Outputs outputs) {
      CopyOnHost(copy, SizeOf(dtype), inputs[0], outputs[0]);
    });
  }

  std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count) override {
    const Array element = Array::FromDoubles({}, {value}, dtype);
    const StridedCopy repeat{.extents = {count}, .source_strides = {0}, .target_strides = {1}};
    return MakeKernel([element, repeat](Inputs, Outputs outputs) {
      CopyOnHost(repeat, element.bytes(), element.data(), outputs[0]);
    });
  }
};

}  // namespace

std::unique_ptr<Backend> MakeReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace partita

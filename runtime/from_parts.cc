#include "runtime/from_parts.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ops_info/fused/parts.h"

namespace partita {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kUnplaced = -1;

std::unique_ptr<Kernel> PreparePart(Backend& backend, const Parts& parts, const Parts::Part& part) {
  if (const auto* call = std::get_if<Call>(&part.action)) return backend.Prepare(*call);
  const TensorType& target = parts.operands[part.writes[0]];
  if (const auto* copy = std::get_if<StridedCopy>(&part.action)) {
    return backend.PrepareCopy(Simplify(*copy), target.dtype);
  }
  return backend.PrepareFill(0, target.dtype, NumElements(target.shape));
}

class PartsKernel final : public Kernel {
 public:
  PartsKernel(Backend& backend, const Call& call)
      : parts_(PartsOf(call)),
        first_temporary_(call.inputs.size() + call.outputs.size()),
        offsets_(parts_.operands.size(), kUnplaced) {
    PlaceTemporaries();
    for (const Parts::Part& part : parts_.parts) {
      kernels_.push_back(PreparePart(backend, parts_, part));
      inner_bytes_ = std::max(inner_bytes_, kernels_.back()->WorkspaceBytes());
      reads_.reserve(part.reads.size());
      writes_.reserve(part.writes.size());
    }
  }

  int64_t WorkspaceBytes() const override { return temporary_bytes_ + inner_bytes_; }

  void Run(std::span<const void* const> inputs, std::span<void* const> outputs,
           void* workspace) override {
    auto* const base = static_cast<std::byte*>(workspace);
    const auto writable = [&](size_t operand) -> void* {
      return operand < first_temporary_ ? outputs[operand - inputs.size()]
                                        : base + offsets_[operand];
    };
    for (size_t p = 0; p < kernels_.size(); ++p) {
      reads_.clear();
      writes_.clear();
      for (const size_t operand : parts_.parts[p].reads) {
        reads_.push_back(operand < inputs.size() ? inputs[operand] : writable(operand));
      }
      for (const size_t operand : parts_.parts[p].writes) writes_.push_back(writable(operand));
      kernels_[p]->Run(reads_, writes_, base + temporary_bytes_);
    }
  }

 private:
  // They follow each other, and start over whenever none is in use.
  void PlaceTemporaries() {
    std::vector<size_t> last_read(parts_.operands.size());
    for (size_t p = 0; p < parts_.parts.size(); ++p) {
      for (const int operand : parts_.parts[p].reads) last_read[operand] = p;
    }
    int64_t end = 0;
    size_t in_use_until = 0;
    for (size_t p = 0; p < parts_.parts.size(); ++p) {
      if (p > in_use_until) end = 0;
      for (const size_t operand : parts_.parts[p].writes) {
        if (operand < first_temporary_ || offsets_[operand] != kUnplaced) continue;
        const TensorType& type = parts_.operands[operand];
        const int64_t bytes = NumElements(type.shape) * SizeOf(type.dtype);
        offsets_[operand] =
            std::exchange(end, end + (bytes + kAlignment - 1) / kAlignment * kAlignment);
        in_use_until = std::max(in_use_until, last_read[operand]);
        temporary_bytes_ = std::max(temporary_bytes_, end);
      }
    }
  }

  const Parts parts_;
  const size_t first_temporary_;
  std::vector<int64_t> offsets_;  // Of each operand that is a temporary.
  int64_t temporary_bytes_ = 0;
  int64_t inner_bytes_ = 0;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::vector<const void*> reads_;
  std::vector<void*> writes_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareFromParts(Backend& backend, const Call& call) {
  return std::make_unique<PartsKernel>(backend, call);
}

}  // namespace partita

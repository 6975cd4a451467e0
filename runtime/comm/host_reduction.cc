#include "runtime/comm/host_reduction.h"

#include <Eigen/Core>
#include <algorithm>

#include "graph/error.h"

namespace partita {
namespace {

// Small enough that the running values stay in the first-level cache.
constexpr int64_t kBlock = 1024;

template <typename T, typename Accumulator = T>
void Reduce(std::span<const std::byte* const> parts, std::byte* result, int64_t count,
            Reduction reduction) {
  using Elements = Eigen::Array<T, Eigen::Dynamic, 1>;
  Eigen::Array<Accumulator, Eigen::Dynamic, 1, Eigen::ColMajor, kBlock> running;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t size = std::min(kBlock, count - begin);
    const auto block = [&](const std::byte* part) {
      return Eigen::Map<const Elements>(reinterpret_cast<const T*>(part) + begin, size);
    };
    running = block(parts[0]).template cast<Accumulator>();
    for (const std::byte* part : parts.subspan(1)) {
      const auto stored = block(part);
      const auto& next = stored.template cast<Accumulator>();
      switch (reduction) {
        case Reduction::kSum: running += next; break;
        case Reduction::kMax: running = running.template max<Eigen::PropagateNaN>(next); break;
        case Reduction::kMin: running = running.template min<Eigen::PropagateNaN>(next); break;
      }
    }
    Eigen::Map<Elements>(reinterpret_cast<T*>(result) + begin, size) = running.template cast<T>();
  }
}

}  // namespace

void ReduceParts(std::span<const std::byte* const> parts, std::byte* result, int64_t count,
                 DType dtype, Reduction reduction) {
  switch (dtype) {
    case DType::kFloat16: return Reduce<Eigen::half, float>(parts, result, count, reduction);
    case DType::kBFloat16: return Reduce<Eigen::bfloat16, float>(parts, result, count, reduction);
    case DType::kFloat32: return Reduce<float>(parts, result, count, reduction);
    case DType::kFloat64: return Reduce<double>(parts, result, count, reduction);
    case DType::kInt64: return Reduce<int64_t>(parts, result, count, reduction);
    default:
      PARTITA_CHECK(dtype == DType::kBool);
      return Reduce<uint8_t>(parts, result, count,
                             reduction == Reduction::kSum ? Reduction::kMax : reduction);
  }
}

}  // namespace partita

#include <algorithm>
#include <array>
#include <type_traits>

#include "graph/array.h"
#include "graph/error.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cpu/broadcast_map.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {
namespace {

template <size_t N>
std::array<Shape, N> InputShapes(const Call& call) {
  std::array<Shape, N> shapes;
  for (size_t k = 0; k < N; ++k) shapes[k] = call.inputs[k].shape;
  return shapes;
}

template <size_t N>
std::unique_ptr<Kernel> PrepareMap(simd::Map function, const Call& call, int threads) {
  const BroadcastMap<N> map(function, call.outputs[0].shape, InputShapes<N>(call), threads);
  return MakeKernel([map, types = OpTypes(call)](Inputs inputs, Outputs outputs) {
    std::array<simd::ConstFloats, N> operands;
    for (size_t k = 0; k < N; ++k) operands[k] = {inputs[k], types.inputs[k].dtype};
    map.Run(operands, {outputs[0], types.outputs[0].dtype});
  });
}

void ConvertRun(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (ComputesInFloat32(from_type) && ComputesInFloat32(to_type)) {
    simd::Convert({from, from_type}, {to, to_type}, count, 1);
  } else {
    ConvertElements(from, from_type, to, to_type, count);
  }
}

// What does not take floats to floats is a plain loop over dense operands, which the compiler
// vectorises. Operands that are repeated, or of another type, pass through a small buffer.
using Loop = void (*)(const void* const* operands, void* out, int64_t count);

template <ScalarOp kOp, typename T, size_t... kIndex>
void ScalarLoop(const void* const* given, void* out, int64_t count) {
  const T* const operands[] = {static_cast<const T*>(given[kIndex])...};
  using Result = decltype(ScalarFunction<kOp>()(operands[kIndex][0]...));
  for (int64_t i = 0; i < count; ++i) {
    static_cast<Result*>(out)[i] = ScalarFunction<kOp>()(operands[kIndex][i]...);
  }
}

template <typename T>
void WhereLoop(const void* const* operands, void* out, int64_t count) {
  const auto* condition = static_cast<const uint8_t*>(operands[0]);
  const auto* a = static_cast<const T*>(operands[1]);
  const auto* b = static_cast<const T*>(operands[2]);
  for (int64_t i = 0; i < count; ++i) {
    const T if_true = a[i];
    const T if_false = b[i];
    static_cast<T*>(out)[i] = condition[i] != 0 ? if_true : if_false;
  }
}

// Null if the operator does not take T, or if its loop for T is in simd/map.cc.
template <typename T>
Loop LoopOf(ScalarOp op) {
#define PARTITA_UNARY(name) \
  if (op == ScalarOp::k##name) return ScalarLoop<ScalarOp::k##name, T, 0>;
#define PARTITA_BINARY(name) \
  if (op == ScalarOp::k##name) return ScalarLoop<ScalarOp::k##name, T, 0, 1>;
  PARTITA_COMPARISON_OPS(PARTITA_BINARY)
  if constexpr (std::is_same_v<T, uint8_t>) {
    PARTITA_UNARY_BOOL_OPS(PARTITA_UNARY)
    PARTITA_BINARY_BOOL_OPS(PARTITA_BINARY)
  } else if constexpr (std::is_same_v<T, float>) {
    PARTITA_UNARY_TEST_OPS(PARTITA_UNARY)
  } else {
    PARTITA_UNARY_NUMBER_OPS(PARTITA_UNARY)
    PARTITA_BINARY_NUMBER_OPS(PARTITA_BINARY)
  }
#undef PARTITA_UNARY
#undef PARTITA_BINARY
  return nullptr;
}

Loop LoopOf(ScalarOp op, DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return LoopOf<float>(op);
    case DType::kFloat64: return LoopOf<double>(op);
    case DType::kInt64: return LoopOf<int64_t>(op);
    case DType::kBool: return LoopOf<uint8_t>(op);
    default: return nullptr;
  }
}

constexpr int64_t kBufferElements = 512;

// One operand of a Loop.
struct Feed {
  DType stored = DType::kFloat32;
  DType wanted = DType::kFloat32;
  int64_t element_size = 0;
  bool repeated = false;

  const void* Elements(const void* operand, int64_t offset, int64_t count, void* buffer) const {
    const void* from = static_cast<const std::byte*>(operand) + offset * element_size;
    if (stored != wanted) {
      ConvertRun(from, stored, buffer, wanted, repeated ? 1 : count);
      from = buffer;
    }
    if (!repeated) return from;
    VisitBits(wanted, [&]<typename T>(T) {
      std::fill_n(static_cast<T*>(buffer), count, T{*static_cast<const T*>(from)});
    });
    return buffer;
  }
};

// `wanted` holds the types that the loop reads.
template <size_t N>
std::unique_ptr<Kernel> PrepareLoop(Loop loop, const std::array<DType, N>& wanted, const Call& call,
                                    int threads) {
  const Walk<N> walk = BroadcastWalk(call.outputs[0].shape, InputShapes<N>(call));
  const Parallel parallel(threads, walk.size(), 2);
  std::array<Feed, N> feeds;
  for (size_t k = 0; k < N; ++k) {
    const DType stored = call.inputs[k].dtype;
    feeds[k] = {stored, wanted[k], SizeOf(stored), walk.steps()[k] == 0};
  }
  const int64_t result_size = SizeOf(call.outputs[0].dtype);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      alignas(double) std::byte buffers[N][kBufferElements * sizeof(double)];
      walk.ForRuns(begin, end, [&](int64_t position, const auto& offsets, int64_t size) {
        for (int64_t done = 0; done < size; done += kBufferElements) {
          const int64_t count = std::min(kBufferElements, size - done);
          const void* operands[N];
          for (size_t k = 0; k < N; ++k) {
            const int64_t offset = offsets[k] + done * walk.steps()[k];
            operands[k] = feeds[k].Elements(inputs[k], offset, count, buffers[k]);
          }
          loop(operands, static_cast<std::byte*>(outputs[0]) + (position + done) * result_size,
               count);
        }
      });
    });
  });
}

std::unique_ptr<Kernel> PrepareScalarOp(ScalarOp op, const Call& call, int threads) {
  const bool unary = call.inputs.size() == 1;
  const DType dtype = AccumulatorOf(call.inputs[0].dtype);
  if (const simd::Map map = simd::MapOf(op); map != nullptr && dtype == DType::kFloat32) {
    return unary ? PrepareMap<1>(map, call, threads) : PrepareMap<2>(map, call, threads);
  }
  const Loop loop = LoopOf(op, dtype);
  if (loop == nullptr) RefuseTypes(call);
  return unary ? PrepareLoop<1>(loop, {dtype}, call, threads)
               : PrepareLoop<2>(loop, {dtype, dtype}, call, threads);
}

}  // namespace

std::unique_ptr<Kernel> PrepareElementwise(const Call& call, const Context& context) {
  const std::optional<ScalarOp> op = ScalarOpNamed(call.op);
  if (!op) {
    throw InputError("the CPU has no kernel for {}; `precision=fp64` runs its reference", call.op);
  }
  return PrepareScalarOp(*op, call, context.threads);
}

std::unique_ptr<Kernel> PrepareAddInto(const Call& call, const Context& context) {
  if (call.inputs[0].dtype != DType::kFloat64 && call.inputs[1].dtype == DType::kFloat64) {
    return PrepareLoop<2>(ScalarLoop<ScalarOp::kAdd, float, 0, 1>,
                          {DType::kFloat32, DType::kFloat32}, call, context.threads);
  }
  return PrepareScalarOp(ScalarOp::kAdd, call, context.threads);
}

std::unique_ptr<Kernel> PrepareWhere(const Call& call, const Context& context) {
  const DType dtype = call.outputs[0].dtype;
  const Loop loop = VisitBits(dtype, []<typename T>(T) -> Loop { return WhereLoop<T>; });
  return PrepareLoop<3>(loop, {DType::kBool, dtype, dtype}, call, context.threads);
}

std::unique_ptr<Kernel> PrepareCast(const Call& call, const Context& context) {
  const DType from = call.inputs[0].dtype;
  const DType to = call.outputs[0].dtype;
  const Parallel parallel(context.threads, NumElements(call.inputs[0].shape), 1);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    if (inputs[0] == outputs[0]) return;  // Only a cast to the same type runs in place.
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      ConvertRun(static_cast<const std::byte*>(inputs[0]) + begin * SizeOf(from), from,
                 static_cast<std::byte*>(outputs[0]) + begin * SizeOf(to), to, end - begin);
    });
  });
}

}  // namespace partita::cpu

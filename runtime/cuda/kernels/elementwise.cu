#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/elementwise.h"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {
namespace {

// Truth values come back as 0 or 1. An operator of one input ignores `b`.
template <typename T>
__device__ T Apply(ScalarOp op, T a, T b) {
#define PARTITA_UNARY_CASE(name) \
  case ScalarOp::k##name: return scalar::name(a);
#define PARTITA_BINARY_CASE(name) \
  case ScalarOp::k##name: return scalar::name(a, b);
  // clang-format off
  if constexpr (std::is_floating_point_v<T>) {
    switch (op) {
      PARTITA_UNARY_OPS(PARTITA_UNARY_CASE)
      PARTITA_BINARY_OPS(PARTITA_BINARY_CASE)
    }
  } else {
    switch (op) {
      PARTITA_UNARY_NUMBER_OPS(PARTITA_UNARY_CASE)
      PARTITA_UNARY_BOOL_OPS(PARTITA_UNARY_CASE)
      PARTITA_BINARY_NUMBER_OPS(PARTITA_BINARY_CASE)
      PARTITA_COMPARISON_OPS(PARTITA_BINARY_CASE)
      PARTITA_BINARY_BOOL_OPS(PARTITA_BINARY_CASE)
      default: break;  // Shape inference refuses integers for the rest.
    }
  }
  // clang-format on
#undef PARTITA_UNARY_CASE
#undef PARTITA_BINARY_CASE
  return 0;
}

template <typename T>
void ScalarOpAs(const Operands& operands, const Broadcast& broadcast, ScalarOp op) {
  const In a = operands.in[0];
  const In b = operands.in[1];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, broadcast.count, [=] __device__(int64_t i) {
    const T second = b.data == nullptr ? T(0) : Load<T>(b, broadcast.inputs[1](i));
    Store(y, i, Apply(op, Load<T>(a, broadcast.inputs[0](i)), second));
  });
}

template <typename T>
void WhereAs(const Operands& operands, const Broadcast& broadcast) {
  const In condition = operands.in[0];
  const In a = operands.in[1];
  const In b = operands.in[2];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, broadcast.count, [=] __device__(int64_t i) {
    const bool first = Load<int64_t>(condition, broadcast.inputs[0](i)) != 0;
    Store(y, i, first ? Load<T>(a, broadcast.inputs[1](i)) : Load<T>(b, broadcast.inputs[2](i)));
  });
}

template <typename T>
void CastAs(const Operands& operands, int64_t count) {
  const In x = operands.in[0];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, count, [=] __device__(int64_t i) { Store(y, i, Load<T>(x, i)); });
}

template <int kSize>
__device__ void ConvertPack(In x, In addend, Out y, int64_t position) {
  float values[kSize];
  LoadFloats(x, position, values);
  if (addend.data != nullptr) {
    float added[kSize];
    LoadFloats(addend, position, added);
#pragma unroll
    for (int e = 0; e < kSize; ++e) values[e] += added[e];
  }
  StoreFloats(y, position, values);
}

}  // namespace

void LaunchConvertFloats(const Operands& operands, int64_t count) {
  constexpr int kSize = 8;
  const In x = operands.in[0];
  const In addend = operands.in[1];
  const Out y = operands.out[0];
  const int64_t packs = count / kSize;
  ThreadForEach(operands.stream, packs + count % kSize, [=] __device__(int64_t i) {
    if (i < packs) return ConvertPack<kSize>(x, addend, y, i);
    ConvertPack<1>(x, addend, y, packs * kSize + i - packs);
  });
}

void LaunchScalarOp(const Operands& operands, const Broadcast& broadcast, ScalarOp op) {
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { ScalarOpAs<decltype(zero)>(operands, broadcast, op); });
}

void LaunchWhere(const Operands& operands, const Broadcast& broadcast) {
  WithArithmeticOf(operands.in[1].dtype,
                   [&](auto zero) { WhereAs<decltype(zero)>(operands, broadcast); });
}

void LaunchCast(const Operands& operands, int64_t count) {
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { CastAs<decltype(zero)>(operands, count); });
}

void LaunchDropout(const Operands& operands, int64_t count, const DropoutMask& mask) {
  const In x = operands.in[0];
  const In key = operands.in[1];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, count, [=] __device__(int64_t i) {
    const float factor = DropoutFactor(mask, key, GlobalPosition(mask, key, i));
    Store(y, i, factor == 0 ? 0.0F : factor * Load(x, i));
  });
}

}  // namespace partita::cuda

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/elementwise.h"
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

}  // namespace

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

void LaunchRotary(const Operands& operands, const Broadcast& broadcast, int64_t width,
                  bool adjoint) {
  const In x = operands.in[0];
  const In cos = operands.in[1];
  const In sin = operands.in[2];
  const Out y = operands.out[0];
  const int64_t half = width / 2;
  // One thread turns both elements of a pair, so y may be x.
  ThreadForEach(operands.stream, broadcast.count / 2, [=] __device__(int64_t pair) {
    const int64_t low = pair / half * width + pair % half;
    const int64_t high = low + half;
    const float x_low = Load(x, low);
    const float x_high = Load(x, high);
    const float sin_low = Load(sin, broadcast.inputs[2](low));
    const float sin_high = Load(sin, broadcast.inputs[2](high));
    const float y_low = x_low * Load(cos, broadcast.inputs[1](low));
    const float y_high = x_high * Load(cos, broadcast.inputs[1](high));
    Store(y, low, y_low + x_high * (adjoint ? sin_high : -sin_low));
    Store(y, high, y_high + x_low * (adjoint ? -sin_low : sin_high));
  });
}

}  // namespace partita::cuda

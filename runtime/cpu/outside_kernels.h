#pragma once

// CPU kernels for operators that a program adds from outside the tree.

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/backend.h"

namespace partita {

// Computes one rank's part of a call, whose types are local. Operands are dense, and floats are
// float32: 16-bit ones are converted around it. Several threads may call it at once.
using CpuKernel = std::function<void(const Call& call, std::span<const void* const> inputs,
                                     std::span<void* const> outputs)>;

// Call it only from a namespace-scope initialiser, as RegisterOp.
bool RegisterCpuKernel(std::string op, CpuKernel kernel);

namespace cpu {

struct Context;

bool HasOutsideKernel(const std::string& op);
std::unique_ptr<Kernel> PrepareOutside(const Call& call, const Context& context);

}  // namespace cpu
}  // namespace partita

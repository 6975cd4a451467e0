#pragma once

// What it takes to add an operator from outside the tree: OpInfo with RegisterOp, and
// RegisterCpuKernel. See docs/adding-an-operator.md.

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"
#include "runtime/cpu/outside_kernels.h"

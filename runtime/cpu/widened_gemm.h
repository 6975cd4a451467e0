#pragma once

#include <memory>

#include "runtime/cpu/gemm.h"

namespace partita::cpu {

// Whether float32 copies of one product's matrices would outgrow those of its pieces.
bool IsWidenedInPieces(const Gemm& gemm);

// For 16-bit factors, which it widens a piece at a time. Sums are float32 until they are whole. An
// addend is the third input, and has the type of the result.
std::unique_ptr<Kernel> PrepareWidenedGemm(const Gemm& gemm, DType result, bool has_addend,
                                           int threads);

}  // namespace partita::cpu

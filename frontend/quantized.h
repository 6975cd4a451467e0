#pragma once

// Widening quantised tensors to float32, a shard at a time.

#include <memory>
#include <optional>
#include <string>

#include "frontend/same_values.h"
#include "io/array_reader.h"

namespace partita {

// The rows and columns that share a scale, if the config is there and states them.
std::optional<Shape> ScaleBlockOf(const std::string& config_path);

// Matrices of FP8 values, with a scale for each block. The last blocks may be smaller. Throws
// InputError if the scales do not fit.
LazyTensor WidenedFp8(const StoredArray& codes, StoredArray scales,
                      const std::optional<Shape>& block,
                      const std::shared_ptr<ArrayReader>& reader);

// MXFP4, in which each run of 32 values along the last axis is 16 bytes and an exponent. Throws
// InputError unless the two make a tensor of `shape`.
LazyTensor WidenedMxfp4(const StoredArray& blocks, const StoredArray& exponents, const Shape& shape,
                        const std::shared_ptr<ArrayReader>& reader);

}  // namespace partita

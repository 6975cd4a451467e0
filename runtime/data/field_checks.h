#pragma once

// Both throw InputError, with `source` at the message's start.

#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/data/dataset.h"

namespace partita {

// An array of this type can supply the field's rows.
void RequireFit(const std::string& source, const TensorType& array, const DataField& field);

// Ids and labels lie within the field's limit. The elements are of the field's type.
void RequireInRange(const std::string& source, const DataField& field, int64_t first_row,
                    int64_t rows, const std::byte* elements);

}  // namespace partita

#include "program/gpu/product_layout.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "graph/arithmetic.h"
#include "graph/error.h"
#include "ops_info/product_letters.h"
#include "program/gpu/workspace.h"

namespace partita {
namespace {

using Letters = std::string;

// Below this extent in any of m, n and k, the copies cost more than aligned kernels save.
constexpr int64_t kLeastExtentToPad = 128;
constexpr int64_t kAlignedElements = 8;

// Those of `letters` that are in `other`, and those that are not.
Letters Among(Letters letters, const Letters& other) {
  std::erase_if(letters, [&](char letter) { return other.find(letter) == Letters::npos; });
  return letters;
}

Letters Outside(Letters letters, const Letters& other) {
  std::erase_if(letters, [&](char letter) { return other.find(letter) != Letters::npos; });
  return letters;
}

// Letters that make one dimension of the matrices.
struct Group {
  Letters letters;
  int64_t size = 1;
  int64_t padded = 1;
  bool is_summed = false;
};

// The batch, the rows and the columns.
using Form = std::array<Group, 3>;

// Nothing if an operand with these letters has the form already.
std::optional<ProductLayout::Staged> Stage(const ProductLetters& sum, const Letters& letters,
                                           const Form& form, DType dtype, int64_t& used_bytes) {
  const bool padded = std::ranges::any_of(form, [](const Group& g) { return g.size != g.padded; });
  if (!padded && letters == form[0].letters + form[1].letters + form[2].letters) return {};
  const Shape whole = {form[0].padded, form[1].padded, form[2].padded};
  const Shape steps = RowMajorStrides(whole);
  const Shape source_strides = RowMajorStrides(sum.ShapeOf(letters));
  ProductLayout::Staged staged = {.offset = used_bytes};
  for (size_t g = 0; g < form.size(); ++g) {
    const Group& group = form[g];
    const Shape inner = RowMajorStrides(sum.ShapeOf(group.letters));
    for (size_t d = 0; d < inner.size(); ++d) {
      staged.copy.extents.push_back(sum.extents.at(group.letters[d]));
      staged.copy.source_strides.push_back(source_strides[letters.find(group.letters[d])]);
      staged.copy.target_strides.push_back(inner[d] * steps[g]);
    }
    if (!group.is_summed || group.size == group.padded) continue;
    staged.padding = {
        .extents = whole, .target_offset = group.size * steps[g], .target_strides = steps};
    staged.padding->extents[g] = group.padded - group.size;
  }
  used_bytes += RoundUp(NumElements(whole) * SizeOf(dtype), kOperandAlignment);
  return staged;
}

}  // namespace

ProductLayout::ProductLayout(const Call& call) {
  ProductLetters sum(call);
  const Letters items = Among(Among(sum.c, sum.a), sum.b);
  Letters rows = Outside(sum.c, sum.b);
  Letters columns = Outside(sum.c, sum.a);
  if (sum.c != items + rows + columns && sum.c == items + columns + rows) {
    swapped = true;
    std::swap(sum.a, sum.b);
    std::swap(rows, columns);
  }
  // If the two disagree on the order of these letters, the smaller gives way.
  const Letters terms = Outside(sum.SizeOf(sum.a) >= sum.SizeOf(sum.b) ? sum.a : sum.b, sum.c);
  a_transposed = sum.a != items + rows + terms && sum.a == items + terms + rows;
  b_transposed = sum.b != items + terms + columns && sum.b == items + columns + terms;

  const DType dtype = call.inputs[0].dtype;
  const int64_t least = std::min({sum.SizeOf(rows), sum.SizeOf(columns), sum.SizeOf(terms)});
  const bool pads = IsHalf(dtype) && least >= kLeastExtentToPad;
  const auto group = [&](const Letters& letters, bool runs_along_a_row) {
    const int64_t size = sum.SizeOf(letters);
    return Group{letters, size, pads && runs_along_a_row ? RoundUp(size, kAlignedElements) : size};
  };
  const Group of_batch = group(items, false);
  const Group of_m = group(rows, a_transposed);
  const Group of_n = group(columns, true);
  Group of_k = group(terms, !a_transposed || b_transposed);
  of_k.is_summed = true;
  batch = of_batch.padded;
  m = of_m.padded;
  n = of_n.padded;
  k = of_k.padded;

  const auto stage = [&](const Letters& letters, Form form, bool transposed, DType type) {
    if (transposed) std::swap(form[1], form[2]);
    return Stage(sum, letters, form, type, staged_bytes);
  };
  a = stage(sum.a, {of_batch, of_m, of_k}, a_transposed, dtype);
  b = stage(sum.b, {of_batch, of_k, of_n}, b_transposed, dtype);
  c = stage(sum.c, {of_batch, of_m, of_n}, false, call.outputs[0].dtype);
  if (!call.attributes.Flag("has_bias")) return;
  PARTITA_CHECK(sum.c.ends_with(columns) && NumElements(call.inputs[2].shape) == of_n.size);
  bias = stage(columns, {Group(), Group(), of_n}, false, dtype);
}

}  // namespace partita

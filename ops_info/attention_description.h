#pragma once

// The one description of attention, which the reference, both back ends and the cost model read in
// place of the operators' attributes. It does not use the registry, which the CUDA library lacks.

#include <cstdint>
#include <optional>
#include <string_view>

#include "ops_info/call.h"
#include "ops_info/ops/position_mask.h"

namespace partita {

// Which of the four attention operators.
struct AttentionPass {
  bool backward = false;
  bool packed = false;  // The queries, keys and values are one operand, and so are their gradients.
};

// Only for one of those four.
AttentionPass AttentionPassOf(std::string_view op);

// Where a call has the inputs that not every form has. They follow the others.
struct AttentionInputs {
  std::optional<int> bias;
  std::optional<int> random_key;
  std::optional<int> document_starts;
  std::optional<int> sinks;  // The gradient needs none, since they are part of `out` and `lse`.
  int count = 0;             // Of all inputs.
};

// What attention computes, whatever its sizes and its pass.
struct AttentionForm {
  bool drops() const { return dropout != 0; }
  AttentionInputs InputsOf(AttentionPass pass) const;

  double scale = 1;
  PositionMask mask;
  bool has_bias = false;
  double dropout = 0;
  int64_t dropout_stream = 0;
  bool has_documents =
      false;  // They hide more keys than `mask` does, but only the data says which.
  double cap = 0;
  bool has_sinks = false;
};

// Throws InputError if the settings contradict each other, or these numbers of queries and keys.
void CheckForm(const AttentionForm& form, int64_t queries, int64_t keys);

Attributes AttributesOf(const AttentionForm& form);
// Throws InputError if an attribute is missing.
AttentionForm AttentionFormOf(const Attributes& attributes);

// One call of attention, with the sizes of the operands that are given: whole, or one rank's.
struct AttentionDescription : AttentionForm, AttentionPass {
  AttentionDescription(AttentionPass pass, const OpTypes& types);
  explicit AttentionDescription(const Call& call)
      : AttentionDescription(AttentionPassOf(call.op), call) {
    is_repeatable = !call.attributes.Flag("may_vary");
  }

  int64_t query_heads() const { return key_heads * group; }
  // The products that each score takes part in. Over `width`: the score itself, and for the
  // gradient also dq and dk. Over `value_width`: the output, or the weight's gradient and dv.
  int key_products() const { return backward ? 3 : 1; }
  int value_products() const { return backward ? 2 : 1; }
  // Of the scores, by queries that start at `priced_first_query`.
  double ShareSeen() const;

  AttentionInputs input_at;
  DType dtype = DType::kFloat32;
  bool trains_bias = false;
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t key_heads = 0;
  int64_t group = 1;  // The query heads of each key head.
  int64_t width = 0;  // Of queries and keys.
  int64_t value_width = 0;
  Shape bias;  // Empty if there is none.
  // Prices see no shards. Unless PriceQueriesFrom says otherwise, they take the queries to be the
  // last ones, which have the most to do.
  int64_t priced_first_query = 0;
  // It must give the same bits in every run. Mere types are so only if their attributes say it.
  bool is_repeatable = false;
};

void PriceQueriesFrom(int64_t first_query, Attributes& attributes);

}  // namespace partita

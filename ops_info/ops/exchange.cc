// What the lowering puts around the all-to-alls that take tokens to their experts and back.
//
// RouteTokens(ids[t,k], owners[e]){members} -> (sources, places[t,k], counts[members,2])
// lists a copy of each token for each member that owns one of its experts, member by member and
// token by token. `sources` is that list; its unused entries are out of range, so that Gather picks
// zeros. `places` says where in it a choice's copy is, or is -1 if there is none or an earlier
// choice has the same. `counts` has each member's tokens, and their choices of its experts. An id
// that names no expert, or one whose owner is no member, goes nowhere.
//
// GatherSum(rows[n,w], places[t,k]) -> y[t,w] adds the rows at each token's places, in their order.
// It skips places that are out of range, and reads no other row.

#include <algorithm>

#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/fused_info.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

void ExpectIndices(const TensorType& type, size_t rank, std::string_view role) {
  ExpectDType(type, DType::kInt64, role);
  ExpectRank(type, rank, role);
}

class RouteTokensInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "Lists the ranks to which tokens travel for their experts. Only the lowering makes it.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectIndices(inputs[0], 2, "the id tensor");
    ExpectIndices(inputs[1], 1, "the owner tensor");
    const int64_t members = attributes.Int("members");
    if (members < 1) throw InputError("it needs at least 1 member, not {}", members);
    ExpectValidShape({members, 2});
    const Shape& ids = inputs[0].shape;
    return {{DType::kInt64, {ids[0] * std::min(ids[1], members)}},
            inputs[0],
            {DType::kInt64, {members, 2}}};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto ids = inputs[0].values<int64_t>();
    const auto owners = inputs[1].values<int64_t>();
    const auto sources = outputs[0].values<int64_t>();
    const auto places = outputs[1].values<int64_t>();
    const auto counts = outputs[2].values<int64_t>();
    const int64_t choices = inputs[0].shape()[1];
    std::ranges::fill(sources, inputs[0].shape()[0]);
    std::ranges::fill(places, -1);
    int64_t listed = 0;
    for (int64_t member = 0; member < call.attributes.Int("members"); ++member) {
      for (int64_t i = 0, last_token = -1; i < std::ssize(ids); ++i) {
        if (ids[i] < 0 || ids[i] >= std::ssize(owners) || owners[ids[i]] != member) continue;
        ++counts[2 * member + 1];
        if (i / choices == last_token) continue;
        ++counts[2 * member];
        places[i] = listed;
        sources[listed++] = last_token = i / choices;
      }
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Ints({9, 3}, -1, 6), Ints({6}, -1, 2)}, {{"members", 2}}},
            {{Ints({531, 2}, 0, 11), Ints({12}, 0, 4)}, {{"members", 5}}},
            {{Ints({4, 4}, 1, 1), Ints({3}, 2, 2)}, {{"members", 3}}}};
  }
};

class GatherSumInfo : public FusedInfo {
 public:
  std::string_view Summary() const override {
    return "Adds the rows that return to each token. Only the lowering makes it.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectFloat(inputs[0], "the row tensor");
    ExpectRank(inputs[0], 2, "the row tensor");
    ExpectIndices(inputs[1], 2, "the place tensor");
    const Shape shape = {inputs[1].shape[0], inputs[0].shape[1]};
    ExpectValidShape(shape);
    return {{inputs[0].dtype, shape}};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto rows = inputs[0].values<double>();
    const auto places = inputs[1].values<int64_t>();
    const auto y = outputs[0].values<double>();
    const int64_t width = inputs[0].shape()[1], choices = inputs[1].shape()[1];
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      if (places[i] < 0 || places[i] >= inputs[0].shape()[0]) continue;
      for (int64_t column = 0; column < width; ++column)
        y[i / choices * width + column] += rows[places[i] * width + column];
    }
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({7, 5}), Ints({9, 3}, -2, 7)}},
            {{Floats({6, 1048}), Ints({3, 2}, -1, 5)}},
            {{Floats({2, 8}), Ints({4, 1}, -1, -1)}}};
  }
};

const bool kRouteRegistered = RegisterOp(ops::kRouteTokens, std::make_unique<RouteTokensInfo>());
const bool kSumRegistered = RegisterOp(ops::kGatherSum, std::make_unique<GatherSumInfo>());

}  // namespace
}  // namespace partita

#include "cost_model/speed_name.h"

#include <algorithm>
#include <cstdint>

namespace partita {

std::string_view SpeedName(std::string_view op, const OpTypes& types) {
  constexpr int64_t kManyChannels = 32;
  const bool makes_weight = op == "ConvGradWeight";
  if (!makes_weight && op != "Conv" && op != "ConvGradInput") return op;
  const Shape& weight = (makes_weight ? types.outputs[0] : types.inputs[1]).shape;
  const Shape ones = {1, 1};
  if (types.attributes.Ints("strides") != ones || types.attributes.Ints("dilations") != ones ||
      weight[2] != 3 || weight[3] != 3 || std::min(weight[0], weight[1]) < kManyChannels) {
    return op;
  }
  return makes_weight ? "ConvGradWeight3x3" : op == "Conv" ? "Conv3x3" : "ConvGradInput3x3";
}

}  // namespace partita

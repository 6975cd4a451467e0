#include "ops_info/call.h"

#include <utility>

namespace partita {

Call WholeCall(std::string op, OpTypes types) {
  Call call{std::move(types), std::move(op)};
  for (const TensorType& type : call.inputs) call.input_shards.push_back(Shard::Whole(type.shape));
  for (const TensorType& type : call.outputs) {
    call.output_shards.push_back(Shard::Whole(type.shape));
  }
  return call;
}

}  // namespace partita

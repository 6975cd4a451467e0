#pragma once

#include <string>
#include <vector>

#include "graph/attributes.h"
#include "graph/shape.h"
#include "graph/shard.h"

namespace partita {

// An operator's attributes with the types of its operands, whole or as one rank holds them.
struct OpTypes {
  Attributes attributes;
  std::vector<TensorType> inputs;
  std::vector<TensorType> outputs;
};

// One operator applied to one rank's shards. The types are local, and no operand is empty.
struct Call : OpTypes {
  std::string op;
  std::vector<Shard> input_shards;
  std::vector<Shard> output_shards;
};

// The call in which one rank holds everything.
Call WholeCall(std::string op, OpTypes types);

}  // namespace partita

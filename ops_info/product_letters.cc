#include "ops_info/product_letters.h"

namespace partita {

ProductLetters::ProductLetters(const Call& call) {
  std::string equation = call.attributes.String("equation");
  std::erase(equation, ' ');
  const auto read = [&](size_t first, const Shape& shape) {
    std::string kept;
    for (size_t d = 0; d < shape.size(); ++d) {
      extents[equation[first + d]] = shape[d];
      if (shape[d] != 1) kept += equation[first + d];
    }
    return kept;
  };
  a = read(0, call.inputs[0].shape);
  b = read(equation.find(',') + 1, call.inputs[1].shape);
  c = read(equation.find("->") + 2, call.outputs[0].shape);
}

Shape ProductLetters::ShapeOf(const std::string& letters) const {
  Shape shape;
  for (const char letter : letters) shape.push_back(extents.at(letter));
  return shape;
}

}  // namespace partita

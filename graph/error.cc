#include "graph/error.h"

namespace partita {

void FailCheck(std::string_view condition, std::string_view file, int line) {
  throw std::logic_error(fmt::format("internal error at {}:{}: {}", file, line, condition));
}

}  // namespace partita

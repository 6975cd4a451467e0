// What libFuzzer calls. ./dev fuzz names the target in FUZZ_TARGET.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "frontend/onnx/lower_graph.h"
#include "tests/fuzz/targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

constexpr const char* kDigits = "0123456789";
constexpr const char* kWordLetters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
constexpr std::array kNumbers = {"0",
                                 "0",
                                 "1",
                                 "1",
                                 "2",
                                 "3",
                                 "4",
                                 "5",
                                 "7",
                                 "-1",
                                 "-1",
                                 "-2",
                                 "-7",
                                 "65537",
                                 "2147483647",
                                 "2147483648",
                                 "4294967296",
                                 "4611686018427387904",
                                 "9223372036854775807",
                                 "-9223372036854775808",
                                 "0.5",
                                 "1e-30",
                                 "1e38",
                                 "1e308",
                                 "inf",
                                 "nan"};

// A run of these letters from a random place on, as its start and its length.
std::pair<size_t, size_t> RandomRun(const std::string& text, const char* letters,
                                    std::minstd_rand& random) {
  const size_t inside = text.find_first_of(letters, random() % text.size());
  if (inside == std::string::npos) return {0, 0};
  const size_t start = text.find_last_not_of(letters, inside) + 1;
  return {start, std::min(text.find_first_not_of(letters, start), text.size()) - start};
}

// Most changes to single bytes break a text's syntax, so this changes a number or a word.
void MutateText(std::string& text, std::minstd_rand& random) {
  static const std::vector<std::string> operators = partita::frontend::SupportedOnnxOps();
  const bool numbers = random() % 3 != 0;
  const auto [start, length] = RandomRun(text, numbers ? kDigits : kWordLetters, random);
  const auto [other, other_length] = RandomRun(text, kWordLetters, random);
  const bool is_operator = std::ranges::count(operators, text.substr(start, length)) > 0;
  text.replace(start, length,
               numbers       ? kNumbers[random() % kNumbers.size()]
               : is_operator ? operators[random() % operators.size()]
                             : text.substr(other, other_length));
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (size == 0 || std::count(data, data + size / 2, 0) > 0 || random() % 4 == 0)
    return LLVMFuzzerMutate(data, size, most);
  std::string text(data, data + size);
  MutateText(text, random);
  return text.copy(reinterpret_cast<char*>(data), most);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  partita::Fuzz(std::getenv("FUZZ_TARGET"), {reinterpret_cast<const char*>(data), size});
  return 0;
}

#include "ops_info/ops/scans_reference.h"

#include <cmath>
#include <utility>

namespace partita {
namespace {

TokenLinks LinksOf(const ScanDescription& sizes, const std::vector<Array>& inputs) {
  if (!sizes.has_documents) return {nullptr, sizes.length};
  return {inputs[sizes.starts_input()].values<int64_t>().data(), sizes.length};
}

// The `index`th run of `width` elements.
double* RunOf(const Array& array, int64_t index, int64_t width) {
  return array.values<double>().data() + index * width;
}

// One head of values in one row.
class HeadReference {
 public:
  HeadReference(const LinearAttentionDescription& sizes, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs, int64_t row, int64_t head)
      : sizes_(sizes),
        inputs_(inputs),
        outputs_(outputs),
        links_(LinksOf(sizes, inputs)),
        first_(row * sizes.length),
        head_(head) {}

  void Run() {
    const int64_t size = sizes_.key_width * sizes_.value_width;
    std::vector<double> state(size);
    std::vector<Step> steps;
    for (int64_t token = first_; token < first_ + sizes_.length; ++token) {
      Step step = Advance(token, state);
      if (sizes_.backward) steps.push_back(std::move(step));
    }
    std::vector<double> gradient(size);
    for (int64_t t = std::ssize(steps) - 1; t >= 0; --t) Retreat(first_ + t, steps[t], gradient);
  }

 private:
  using enum LinearAttentionDescription::Operand;

  struct Step {
    std::vector<double> decayed;   // The state, before the token writes to it.
    std::vector<double> residual;  // What it writes, before the rate.
  };

  double* OfKeyHead(const Array& array, int64_t token) const {
    return RunOf(array, token * sizes_.key_heads + head_ / sizes_.group, sizes_.key_width);
  }
  double* OfHead(const Array& array, int64_t token, int64_t width) const {
    return RunOf(array, token * sizes_.heads() + head_, width);
  }
  double Decay(int64_t token, int64_t channel) const {
    const double* logs = OfHead(inputs_[kLogDecays], token, sizes_.decays);
    return links_.Follows(token) ? std::exp(logs[channel % sizes_.decays]) : 0;
  }

  Step Advance(int64_t token, std::vector<double>& state) const {
    const int64_t width = sizes_.value_width;
    const double* query = OfKeyHead(inputs_[kQueries], token);
    const double* key = OfKeyHead(inputs_[kKeys], token);
    const double* value = OfHead(inputs_[kValues], token, width);
    const double rate = *OfHead(inputs_[kRates], token, 1);
    Step step{.residual = std::vector<double>(value, value + width)};
    for (int64_t c = 0; c < sizes_.key_width; ++c) {
      const double decay = Decay(token, c);
      for (int64_t v = 0; v < width; ++v) {
        state[c * width + v] *= decay;
        if (sizes_.delta) step.residual[v] -= key[c] * state[c * width + v];
      }
    }
    if (sizes_.backward) step.decayed = state;
    double* result = sizes_.backward ? nullptr : OfHead(outputs_[0], token, width);
    for (int64_t c = 0; c < sizes_.key_width; ++c) {
      for (int64_t v = 0; v < width; ++v) {
        state[c * width + v] += key[c] * rate * step.residual[v];
        if (result != nullptr) result[v] += query[c] * state[c * width + v];
      }
    }
    return step;
  }

  // Turns the gradient of the state after the token into that of the state before it.
  void Retreat(int64_t token, const Step& step, std::vector<double>& ds) const {
    const int64_t width = sizes_.value_width;
    const double* query = OfKeyHead(inputs_[kQueries], token);
    const double* key = OfKeyHead(inputs_[kKeys], token);
    const double rate = *OfHead(inputs_[kRates], token, 1);
    const double* dy = OfHead(inputs_[sizes_.result_gradient_input()], token, width);
    double* dq = OfKeyHead(outputs_[kQueries], token);
    double* dk = OfKeyHead(outputs_[kKeys], token);
    double* dv = OfHead(outputs_[kValues], token, width);
    double* dlogs = OfHead(outputs_[kLogDecays], token, sizes_.decays);
    double& drate = *OfHead(outputs_[kRates], token, 1);
    for (int64_t c = 0; c < sizes_.key_width; ++c) {
      for (int64_t v = 0; v < width; ++v) {
        const double written = rate * step.residual[v];
        const double total = ds[c * width + v] += query[c] * dy[v];
        dq[c] += (step.decayed[c * width + v] + key[c] * written) * dy[v];
        dk[c] += total * written;
        dv[v] += total * key[c] * rate;
        drate += total * key[c] * step.residual[v];
      }
    }
    for (int64_t c = 0; c < sizes_.key_width; ++c) {
      const double decay = Decay(token, c);
      for (int64_t v = 0; v < width; ++v) {
        const int64_t at = c * width + v;
        if (sizes_.delta) {
          dk[c] -= step.decayed[at] * dv[v];
          ds[at] -= key[c] * dv[v];
        }
        dlogs[c % sizes_.decays] += ds[at] * step.decayed[at];
        ds[at] *= decay;
      }
    }
  }

  const LinearAttentionDescription& sizes_;
  const std::vector<Array>& inputs_;
  const std::vector<Array>& outputs_;
  const TokenLinks links_;
  const int64_t first_;
  const int64_t head_;
};

}  // namespace

void EvaluateScan(const LinearAttentionDescription& sizes, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs) {
  for (int64_t row = 0; row < sizes.batch; ++row) {
    for (int64_t head = 0; head < sizes.heads(); ++head)
      HeadReference(sizes, inputs, outputs, row, head).Run();
  }
}

void EvaluateScan(const SelectiveScanDescription& sizes, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs) {
  using enum SelectiveScanDescription::Operand;
  const TokenLinks links = LinksOf(sizes, inputs);
  const auto x = inputs[kInput].values<double>();
  const auto steps = inputs[kSteps].values<double>();
  const auto exponents = inputs[kExponents].values<double>();
  const auto writes = inputs[kWrites].values<double>();
  const auto reads = inputs[kReads].values<double>();
  std::vector<double> decays(sizes.tokens());
  std::vector<double> states(sizes.tokens() + 1);  // Before each token, and after the last.
  for (int64_t line = 0; line < sizes.channels * sizes.states; ++line) {
    const auto channel = [&](int64_t t) { return t * sizes.channels + line / sizes.states; };
    const auto state = [&](int64_t t) { return t * sizes.states + line % sizes.states; };
    for (int64_t t = 0; t < sizes.tokens(); ++t) {
      decays[t] = links.Follows(t) ? std::exp(steps[channel(t)] * exponents[line]) : 0;
      states[t + 1] = decays[t] * states[t] + writes[state(t)] * x[channel(t)];
      if (!sizes.backward)
        outputs[0].values<double>()[channel(t)] += reads[state(t)] * states[t + 1];
    }
    if (!sizes.backward) continue;
    const auto dy = inputs[sizes.result_gradient_input()].values<double>();
    double dh = 0;
    for (int64_t t = sizes.tokens() - 1; t >= 0; --t) {
      dh += reads[state(t)] * dy[channel(t)];
      outputs[kReads].values<double>()[state(t)] += states[t + 1] * dy[channel(t)];
      outputs[kWrites].values<double>()[state(t)] += dh * x[channel(t)];
      outputs[kInput].values<double>()[channel(t)] += dh * writes[state(t)];
      dh *= decays[t];
      outputs[kSteps].values<double>()[channel(t)] += dh * states[t] * exponents[line];
      outputs[kExponents].values<double>()[line] += dh * states[t] * steps[channel(t)];
    }
  }
}

void EvaluateScan(const CausalConvDescription& sizes, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs) {
  using enum CausalConvDescription::Operand;
  const TokenLinks links = LinksOf(sizes, inputs);
  const auto x = inputs[kInput].values<double>();
  const auto weight = inputs[kWeight].values<double>();
  const auto first_output = outputs[0].values<double>();
  for (int64_t token = 0; token < sizes.tokens(); ++token) {
    for (int64_t lag = 0; lag < sizes.TapsBack(links, token); ++lag) {
      for (int64_t c = 0; c < sizes.channels; ++c) {
        const int64_t to = token * sizes.channels + c;
        const int64_t from = to - lag * sizes.dilation * sizes.channels;
        const int64_t tap = (c + 1) * sizes.taps - 1 - lag;
        if (!sizes.backward) {
          first_output[to] += weight[tap] * x[from];
          continue;
        }
        const double dy = inputs[sizes.result_gradient_input()].values<double>()[to];
        first_output[from] += weight[tap] * dy;
        outputs[kWeight].values<double>()[tap] += x[from] * dy;
      }
    }
  }
}

}  // namespace partita

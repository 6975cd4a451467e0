#include "ops_info/ops/attention_reference.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>

#include "ops_info/attention_description.h"
#include "ops_info/ops/attention_ties.h"
#include "ops_info/ops/dropout_mask.h"

namespace partita {
namespace {

using Vector = std::span<double>;

double Dot(Vector a, Vector b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

void AddScaled(Vector total, double factor, Vector x) {
  for (size_t i = 0; i < total.size(); ++i) total[i] += factor * x[i];
}

// One query of one head, by its local indices.
struct Query {
  int64_t batch = 0;
  int64_t position = 0;
  int64_t head = 0;
  int64_t row = 0;  // Its offset in [batch, queries, heads].
};

// What the forward and the backward pass both compute.
class Scores {
 public:
  Scores(const Call& call, const std::vector<Array>& inputs)
      : attention_(call), q_(inputs[0]), k_(inputs[1]) {
    if (const std::optional<int> bias = attention_.input_at.bias) {
      bias_ = inputs[*bias].values<double>();
      bias_strides_ = BroadcastStrides(attention_.bias, {attention_.batch, attention_.query_heads(),
                                                         attention_.queries, keys()});
    }
    if (const std::optional<int> starts = attention_.input_at.document_starts) {
      document_starts_ = inputs[*starts].values<int64_t>();
    }
    if (const std::optional<int> sinks = attention_.input_at.sinks) {
      sinks_ = inputs[*sinks].values<double>();
    }
    Shard shard = call.input_shards[0];
    if (const std::optional<int> key = attention_.input_at.random_key) {
      mask_.emplace(inputs[*key], attention_.dropout_stream, attention_.dropout);
      shard = shard.AtRow(mask_->first_row());
    }
    global_shape_ = shard.GlobalShape();
    for (int d = 0; d < 3; ++d) global_indices_.push_back(shard.GlobalIndices(d));
  }

  template <typename Visitor>
  void ForEachQuery(const Visitor& visit) const {
    const Shape& shape = q_.shape();
    for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
      visit(Query{row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2], row});
    }
  }

  // The query's vector in an array shaped like q.
  static Vector OfQuery(const Array& array, const Query& query) {
    return array.values<double>().subspan(query.row * array.shape()[3], array.shape()[3]);
  }

  // The vector that the query reads for one key, in an array shaped like k.
  Vector OfKey(const Array& array, const Query& query, int64_t key) const {
    const Shape& shape = array.shape();
    const int64_t head = query.head / attention_.group;
    const int64_t row = (query.batch * shape[1] + key) * shape[2] + head;
    return array.values<double>().subspan(row * shape[3], shape[3]);
  }

  int64_t BiasOffset(const Query& query, int64_t key) const {
    return query.batch * bias_strides_[0] + query.head * bias_strides_[1] +
           query.position * bias_strides_[2] + key * bias_strides_[3];
  }

  // Scaled, capped and biased, up to the last key that the query sees.
  std::vector<double> Of(const Query& query) const {
    const int64_t token = query.batch * attention_.queries + query.position;
    const KeyRange seen =
        attention_.mask.KeysOf(global_indices_[1][query.position], keys(),
                               document_starts_.empty() ? 0 : document_starts_[token]);
    std::vector<double> scores(seen.end, -INFINITY);
    for (int64_t key = seen.begin; key < seen.end; ++key) {
      scores[key] = Scaled(query, key);
      if (cap() != 0) scores[key] = cap() * std::tanh(scores[key] / cap());
      if (!bias_.empty()) scores[key] += bias_[BiasOffset(query, key)];
    }
    return scores;
  }

  // Of a score, by the dot product of its query and its key.
  double Slope(const Query& query, int64_t key) const {
    const double bend = cap() == 0 ? 0 : std::tanh(Scaled(query, key) / cap());
    return attention_.scale * (1 - bend * bend);
  }

  double Sink(const Query& query) const { return sinks_.empty() ? -INFINITY : sinks_[query.head]; }

  // `x` under the dropout mask of one score.
  double Dropped(double x, const Query& query, int64_t key) const {
    if (!mask_) return x;
    const int64_t head =
        global_indices_[0][query.batch] * global_shape_[2] + global_indices_[2][query.head];
    const int64_t row = head * global_shape_[1] + global_indices_[1][query.position];
    return mask_->Apply(x, row * keys() + key);
  }

 private:
  int64_t keys() const { return attention_.keys; }
  double cap() const { return attention_.cap; }

  double Scaled(const Query& query, int64_t key) const {
    return attention_.scale * Dot(OfQuery(q_, query), OfKey(k_, query, key));
  }

  AttentionDescription attention_;
  Array q_;
  Array k_;
  Vector bias_;
  Shape bias_strides_;
  std::span<int64_t> document_starts_;
  Vector sinks_;
  std::optional<DropoutMask> mask_;
  Shape global_shape_;  // Of q, as are the indices.
  std::vector<std::vector<int64_t>> global_indices_;
};

double LogSumExp(std::vector<double> scores, double sink) {
  scores.push_back(sink);
  double largest = -INFINITY;
  for (const double score : scores) {
    if (score > largest || std::isnan(score)) largest = score;
  }
  if (largest == -INFINITY) return largest;
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - largest);
  return largest + std::log(sum);
}

std::vector<double> Probabilities(std::vector<double> scores, double log_sum_exp) {
  for (double& score : scores) score = std::exp(score - log_sum_exp);
  if (!LacksCountOfTies(std::max<double>(log_sum_exp, -FLT_MAX))) return scores;
  const double sum = std::reduce(scores.begin(), scores.end());
  for (double& score : scores) score /= sum;
  return scores;
}

}  // namespace

void EvaluateAttention(const Call& call, const std::vector<Array>& inputs,
                       const std::vector<Array>& outputs) {
  const Scores scores(call, inputs);
  const Vector lse = outputs[1].values<double>();
  scores.ForEachQuery([&](const Query& query) {
    const std::vector<double> row = scores.Of(query);
    lse[query.row] = LogSumExp(row, scores.Sink(query));
    if (lse[query.row] == -INFINITY) return;
    const Vector out = Scores::OfQuery(outputs[0], query);
    const std::vector<double> probabilities = Probabilities(row, lse[query.row]);
    for (int64_t key = 0; key < std::ssize(row); ++key) {
      AddScaled(out, scores.Dropped(probabilities[key], query, key),
                scores.OfKey(inputs[2], query, key));
    }
  });
}

void EvaluateAttentionGrad(const Call& call, const std::vector<Array>& inputs,
                           const std::vector<Array>& outputs) {
  const Scores scores(call, inputs);
  const Vector lse = inputs[4].values<double>();
  const Vector dbias = outputs.size() > 3 ? outputs[3].values<double>() : Vector();
  scores.ForEachQuery([&](const Query& query) {
    if (lse[query.row] == -INFINITY) return;
    const std::vector<double> row = Probabilities(scores.Of(query), lse[query.row]);
    const Vector q = Scores::OfQuery(inputs[0], query);
    const Vector dq = Scores::OfQuery(outputs[0], query);
    const Vector dout = Scores::OfQuery(inputs[5], query);
    // The mean of the probabilities' gradients, weighted by the probabilities.
    const double mean = Dot(dout, Scores::OfQuery(inputs[3], query));
    for (int64_t key = 0; key < std::ssize(row); ++key) {
      const auto of_key = [&](const Array& array) { return scores.OfKey(array, query, key); };
      const double probability = row[key];
      const double kept = scores.Dropped(probability, query, key);
      const double dscore = kept * Dot(dout, of_key(inputs[2])) - probability * mean;
      const double ddot = dscore * scores.Slope(query, key);
      AddScaled(dq, ddot, of_key(inputs[1]));
      AddScaled(of_key(outputs[1]), ddot, q);
      AddScaled(of_key(outputs[2]), kept, dout);
      if (!dbias.empty()) dbias[scores.BiasOffset(query, key)] += dscore;
    }
  });
}

}  // namespace partita

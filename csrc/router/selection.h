// From one token's logits to its experts and their weights. A lone warp is slow at any chain of instructions, so the
// steps are short, and each is spread over a whole block.
//
// A `Crew` is that block, or one thread on the CPU. It has for_each(count, run), which always gives an index to the
// same thread, sync(), and increment(counter), which is atomic and returns the old value.
#pragma once

#include "core/activation.h"
#include "router/call.h"

namespace megamoe::router {

// Integers in the order of the floats. NaN comes first, so that it is chosen and shows in the weights.
using Key = int;
constexpr Key kNanKey = INT32_MAX, kNoKey = INT32_MIN;

MEGAMOE_INLINE int flip_if_negative(int bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
MEGAMOE_INLINE Key key_of(float value) {
  return value != value ? kNanKey : value == 0 ? 0 : flip_if_negative(bits_as<int>(value));
}
MEGAMOE_INLINE float value_of(Key key) { return bits_as<float>(flip_if_negative(key)); }

// A key and whose it is. Of two equal keys the lower index is better, so no two merits are equal.
struct Merit {
  int64_t order;

  MEGAMOE_INLINE static Merit of(Key key, int index) { return {int64_t(uint64_t(key) << 32 | uint32_t(~index))}; }
  MEGAMOE_INLINE Key key() const { return Key(order >> 32); }
  MEGAMOE_INLINE int index() const { return ~int(order); }

  MEGAMOE_INLINE int place_among(const Merit* merits, int count) const {
    int place = 0;
    MEGAMOE_UNROLLED
    for (int i = 0; i < count; ++i) place += merits[i].order > order;
    return place;
  }
};

// Expert e lies in column e % kColumns.
constexpr int kColumns = kMaxTopk;

// A crew's memory.
struct Scratch {
  struct alignas(16) Fixed {
    Merit column_bests[kColumns];
    float column_sums[kColumns];
    int chosen[kMaxTopk];
    Merit least_candidate;
    int num_candidates;
  };
  Fixed* fixed;
  Merit* merits;      // [expert]
  Merit* candidates;  // up to one an expert, and before that one a group
  float* scores;      // [expert]: the gate's biases at first, and for a softmax then the logits
  float* biases;      // [expert]: those of the selection

  MEGAMOE_INLINE static size_t num_bytes(int num_experts) {
    return sizeof(Fixed) + 2 * num_experts * (sizeof(Merit) + sizeof(float));
  }
  MEGAMOE_INLINE static Scratch in(void* memory, int num_experts) {
    auto* fixed = static_cast<Fixed*>(memory);
    auto* merits = reinterpret_cast<Merit*>(fixed + 1);
    auto* scores = reinterpret_cast<float*>(merits + 2 * num_experts);
    return {fixed, merits, merits + num_experts, scores, scores + num_experts};
  }
};

MEGAMOE_INLINE float softplus(float value) { return value > 20 ? value : log1pf(expf(value)); }

template <class Crew>
class Selection {
 public:
  // This needs no logit, so it can run beside the GEMM.
  MEGAMOE_INLINE Selection(const Call& call, int token, void* memory)
      : call_(call),
        rule_(call.rule),
        num_experts_(call.sizes.num_experts),
        token_(token),
        is_padding_(call.is_padding && call.is_padding[token]),
        at_(Scratch::in(memory, num_experts_)) {
    crew_.for_each(num_experts_, [&](int e) {
      const float of_gate = call.gate_bias.at(e), of_selection = call.selection_bias.at(e);
      at_.scores[e] = of_gate, at_.biases[e] = of_selection;
    });
  }

  // Once every part of the token's logits is written.
  MEGAMOE_INLINE void run() const {
    step(num_experts_, [&](int e) { score_alone(e); });
    if (is_padding_) return crew_.for_each(rule_.topk, [&](int choice) { write(choice, -1, 0); });
    if (rule_.scoring == Scoring::kSoftmax) finish_softmax();
    if (rule_.topk_groups < rule_.num_groups) keep_best_groups();
    choose();
    crew_.for_each(rule_.topk, [&](int choice) { write(choice, at_.fixed->chosen[choice], weight_of(choice)); });
  }

 private:
  template <class Run>
  MEGAMOE_INLINE void step(int count, Run run) const {
    crew_.for_each(count, run);
    crew_.sync();
  }

  template <class Run>
  MEGAMOE_INLINE void for_column(int column, Run run) const {
    MEGAMOE_UNROLLED_4
    for (int e = column; e < num_experts_; e += kColumns) run(e);
  }

  MEGAMOE_INLINE void set_score(int expert, float score) const {
    const Key key = key_of(score + at_.biases[expert]);
    at_.merits[expert] = Merit::of(key, expert);
    at_.scores[expert] = key == kNanKey ? value_of(kNanKey) : score;
  }

  MEGAMOE_INLINE void score_alone(int expert) const {
    const float logit = is_padding_ ? 0 : call_.add_parts(token_, expert) + at_.scores[expert];
    call_.logits[size_t(token_) * num_experts_ + expert] = logit;
    if (rule_.scoring == Scoring::kSoftmax) {
      at_.merits[expert] = Merit::of(key_of(logit), expert), at_.scores[expert] = logit;
    } else {
      set_score(expert, rule_.scoring == Scoring::kSigmoid ? ExactMath::sigmoid(logit) : sqrtf(softplus(logit)));
    }
  }

  MEGAMOE_INLINE void find_column_bests() const {
    step(kColumns, [&](int column) {
      Merit best = Merit::of(kNoKey, column);
      for_column(column, [&](int e) { best.order = greater(best.order, at_.merits[e].order); });
      at_.fixed->column_bests[column] = best;
    });
  }

  MEGAMOE_INLINE void finish_softmax() const {
    find_column_bests();
    Key largest = kNoKey;
    for (const Merit& best : at_.fixed->column_bests) largest = greater(largest, best.key());
    step(kColumns, [&](int column) {
      float sum = 0;
      for_column(column, [&](int e) { sum += at_.scores[e] = expf(at_.scores[e] - value_of(largest)); });
      at_.fixed->column_sums[column] = sum;
    });
    float total = 0;
    for (const float sum : at_.fixed->column_sums) total += sum;
    step(num_experts_, [&](int e) { set_score(e, at_.scores[e] / total); });
  }

  MEGAMOE_INLINE void keep_best_groups() const {
    const int size = num_experts_ / rule_.num_groups;
    Merit* groups = at_.candidates;
    step(rule_.num_groups, [&](int group) {
      Key first = kNoKey, second = kNoKey;
      MEGAMOE_UNROLLED
      for (int e = group * size; e < (group + 1) * size; ++e) {
        second = greater(second, lesser(first, at_.merits[e].key()));
        first = greater(first, at_.merits[e].key());
      }
      groups[group] = Merit::of(key_of(value_of(first) + value_of(second)), group);
    });
    step(num_experts_, [&](int e) {
      if (groups[e / size].place_among(groups, rule_.num_groups) >= rule_.topk_groups)
        at_.merits[e] = Merit::of(kNoKey, e);
    });
  }

  // At least topk experts reach the topk-th of the columns' bests, and usually few more. Only those are compared.
  MEGAMOE_INLINE void choose() const {
    Scratch::Fixed& fixed = *at_.fixed;
    find_column_bests();
    step(kColumns, [&](int column) {
      const Merit best = fixed.column_bests[column];
      if (best.place_among(fixed.column_bests, kColumns) == rule_.topk - 1)
        fixed.least_candidate = best, fixed.num_candidates = 0;
    });
    step(num_experts_, [&](int e) {
      const Merit merit = at_.merits[e];
      if (merit.order >= fixed.least_candidate.order) at_.candidates[crew_.increment(&fixed.num_candidates)] = merit;
    });
    step(fixed.num_candidates, [&](int i) {
      const int place = at_.candidates[i].place_among(at_.candidates, fixed.num_candidates);
      if (place < rule_.topk) fixed.chosen[place] = at_.candidates[i].index();
    });
  }

  MEGAMOE_INLINE float weight_of(int choice) const {
    float total = 0;
    MEGAMOE_UNROLLED_4
    for (int each = 0; each < rule_.topk; ++each) total += at_.scores[at_.fixed->chosen[each]];
    return at_.scores[at_.fixed->chosen[choice]] / (rule_.renormalize && total != 0 ? total : 1) * rule_.scale;
  }

  MEGAMOE_INLINE void write(int choice, int id, float weight) const {
    const size_t slot = size_t(token_) * rule_.topk + choice;
    call_.ids[slot] = id, call_.weights[slot] = weight;
  }

  const Crew crew_ = {};
  const Call& call_;
  const Rule& rule_;
  int num_experts_, token_;
  bool is_padding_;
  Scratch at_;
};

}  // namespace megamoe::router

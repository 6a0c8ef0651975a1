// From one token's logits to its experts and their weights, by a team that can also `sum` a float: see core/team.h.
#pragma once

#include "core/activation.h"
#include "router/call.h"

namespace megamoe::router {

// Integers in the order of the floats. NaN comes first, so that it is chosen and shows in the weights.
using Key = int;
constexpr Key kNanKey = INT32_MAX, kTaken = INT32_MIN;

MEGAMOE_INLINE int flip_if_negative(int bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
MEGAMOE_INLINE Key key_of(float value) {
  return value != value ? kNanKey : value == 0 ? 0 : flip_if_negative(bits_as<int>(value));
}
MEGAMOE_INLINE float value_of(Key key) { return bits_as<float>(flip_if_negative(key)); }

// A team's memory.
struct Scratch {
  float* biases;  // [expert]: those of the selection
  float* scores;  // [expert]: for a softmax, the logits at first
  float* chosen;  // [choice]: its score
  Key* keys;      // [expert]
  Key* group_keys;

  MEGAMOE_INLINE static size_t num_bytes(const Call& call) {
    return sizeof(float) * (3 * call.sizes.num_experts + call.rule.topk + call.rule.num_groups);
  }
  MEGAMOE_INLINE static Scratch in(void* memory, const Call& call) {
    float *biases = static_cast<float*>(memory), *scores = biases + call.sizes.num_experts,
          *chosen = scores + call.sizes.num_experts;
    Key* keys = reinterpret_cast<Key*>(chosen + call.rule.topk);
    return {biases, scores, chosen, keys, keys + call.sizes.num_experts};
  }

  MEGAMOE_INLINE void set_score(int expert, float score) const {
    scores[expert] = score;
    keys[expert] = key_of(score + biases[expert]);
  }
};

// Until the team syncs, a lane touches only the elements that this gives it.
template <class Team, class Run>
MEGAMOE_INLINE void for_own(const Team& team, int count, Run run) {
  for (int index = team.lane(); index < count; index += Team::kSize) run(index);
}

MEGAMOE_INLINE float softplus(float value) { return value > 20 ? value : log1pf(expf(value)); }

// What needs no other expert, so that any thread may do it. The expert's bias is in the scratch.
MEGAMOE_INLINE void score_alone(const Call& call, int token, int expert, const Scratch& scratch) {
  float score = call.finish_logit(token, expert);
  if (call.rule.scoring == Scoring::kSigmoid) score = ExactMath::sigmoid(score);
  if (call.rule.scoring == Scoring::kSqrtSoftplus) score = sqrtf(softplus(score));
  scratch.set_score(expert, score);
}

template <class Team>
MEGAMOE_INLINE void finish_softmax(const Team& team, int count, const Scratch& scratch) {
  float* values = scratch.scores;
  Key top = kTaken;
  for_own(team, count, [&](int e) { top = greater(top, key_of(values[e])); });
  const float largest = value_of(team.max(top));
  float sum = 0;
  for_own(team, count, [&](int e) { sum += values[e] = expf(values[e] - largest); });
  sum = team.sum(sum);
  for_own(team, count, [&](int e) { scratch.set_score(e, values[e] / sum); });
  team.sync();
}

struct Best {
  Key key;
  int index;
};

// The lowest index among equals. At least one key is not taken.
template <class Team>
MEGAMOE_INLINE Best take_best(const Team& team, Key* keys, int count) {
  Best own{kTaken, count};
  for_own(team, count, [&](int index) {
    if (keys[index] > own.key) own = {keys[index], index};
  });
  const Key key = team.max(own.key);
  const int index = -team.max(own.key == key ? -own.index : -count);
  if (index == own.index) keys[index] = kTaken;
  return {key, index};
}

// `start` may be any member. Lanes that start at different ones use different banks of shared memory.
MEGAMOE_INLINE Key key_of_group(const Key* members, int size, int start) {
  Key first = kTaken, second = kTaken;
  for (int i = start; i < start + size; ++i) {
    const Key key = members[i < size ? i : i - size];
    second = greater(second, lesser(first, key));
    first = greater(first, key);
  }
  return key_of(value_of(first) + value_of(second));
}

template <class Team>
MEGAMOE_INLINE void keep_best_groups(const Team& team, const Rule& rule, int num_experts, const Scratch& scratch) {
  const int size = num_experts / rule.num_groups;
  for_own(team, rule.num_groups, [&](int group) {
    scratch.group_keys[group] = key_of_group(scratch.keys + group * size, size, group % size);
  });
  for (int kept = 0; kept < rule.topk_groups; ++kept) take_best(team, scratch.group_keys, rule.num_groups);
  team.sync();
  for_own(team, num_experts, [&](int e) {
    if (scratch.group_keys[e / size] != kTaken) scratch.keys[e] = kTaken;
  });
}

// The team sees what score_alone() left for each expert.
template <class Team>
MEGAMOE_INLINE void select_experts(const Team& team, const Call& call, int token, const Scratch& scratch) {
  const Rule& rule = call.rule;
  const int num_experts = call.sizes.num_experts;
  int64_t* ids = call.ids + size_t(token) * rule.topk;
  float* weights = call.weights + size_t(token) * rule.topk;
  if (call.pads(token)) return for_own(team, rule.topk, [&](int choice) { ids[choice] = -1, weights[choice] = 0; });

  if (rule.scoring == Scoring::kSoftmax) finish_softmax(team, num_experts, scratch);
  if (rule.topk_groups < rule.num_groups) keep_best_groups(team, rule, num_experts, scratch);

  float total = 0;
  for (int choice = 0; choice < rule.topk; ++choice) {
    const Best best = take_best(team, scratch.keys, num_experts);
    const float score = best.key == kNanKey ? value_of(kNanKey) : scratch.scores[best.index];
    total += score;
    if (choice % Team::kSize == team.lane()) ids[choice] = best.index, scratch.chosen[choice] = score;
  }
  const float divisor = rule.renormalize && total != 0 ? total : 1;
  for_own(team, rule.topk, [&](int choice) { weights[choice] = scratch.chosen[choice] / divisor * rule.scale; });
}

}  // namespace megamoe::router

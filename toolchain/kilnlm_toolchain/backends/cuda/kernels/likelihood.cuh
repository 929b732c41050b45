// Log-probabilities, from one row's finite logits. A block takes one row.
//
// Work area: Likelihood::Shared
#pragma once
#include "vocabulary.cuh"

struct Likelihood {
  struct Shared {
    float tops[GROUPS];  // each group's largest logit that is not yet listed
    float of_warp[WARPS];
  };

  const float* logits;
  float largest, log_total;

  INLINE Likelihood(const float* logits, int best, bool listing) : logits(logits), largest(__ldcg(logits + best)) {
    float total = 0;
    for_each_group(logits, [&](int group, float (&x)[4]) {
      UNROLL for (int i = 0; i < 4; i++) total += fast_exp2((x[i] - largest) * LOG2_E);
      if (listing) room().tops[group] = lanes_max<32>(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])));
    });
    log_total = logf(block_sum(total, room().of_warp));
  }

  INLINE int bits_of(float logit) const { return __float_as_int(logit - largest - log_total); }

  // One warp writes the likeliest (token, log-probability). Of equals, the lower token comes first.
  INLINE void list(int count, int* pairs) const {
    u64 last = ~0ull;
    NO_UNROLL for (int rank = 0; rank < count; rank++) {
      u64 key = 0;
      _Pragma("unroll 8") for (int group = lane(); group < GROUPS; group += 32)
        key = larger(key, rank_key(room().tops[group], group));
      int group = winner_token(lanes_winner<1, 32>(key)), first = first_token(group);
      float x[4], top = room().tops[group], next = minus_infinity();
      load_four(logits + first, x);
      u64 keys[4], best = 0;
      UNROLL for (int i = 0; i < 4; i++) {
        keys[i] = first + i < VOCAB ? rank_key(x[i], first + i) : 0;
        if (keys[i] < last) best = larger(best, keys[i]);
      }
      last = lanes_winner<1, 32>(best);
      UNROLL for (int i = 0; i < 4; i++)
        if (keys[i] && keys[i] < last) next = fmaxf(next, x[i]);
      room().tops[group] = lanes_max<32>(next);
      __syncwarp();
      if (lane() == 0)
        pairs[2 * rank] = rank < VOCAB ? winner_token(last) : NO_TOKEN, pairs[2 * rank + 1] = bits_of(top);
    }
  }

 private:
  static INLINE Shared& room() { return *(Shared*)work_area(); }
};

// Penalties, a mask and biases: from one row's logits to those that its token is chosen from. A block takes one row.
//
// Work area: Adjustment::Shared
#pragma once
#include "sample.cuh"

struct Adjustment {
  static constexpr int MASK_WORDS = ceil_div(VOCAB, 32);
  static constexpr float MASKED = -3e38f;  // finite, as a logit that is not fails its row

  struct Shared {
    u64 best;
    u32 mask[PADDED_VOCAB / 32];
  };

  const SamplingRecord& record;
  const int* history;  // then the biases
  const u32* mask;     // or null
  float* adjusted;

  INLINE bool is_needed() const { return mask || record.history > 0 || record.biases > 0; }

  // Returns the greedy choice. `chosen(i)` is the ith of the `step` tokens that this call has given.
  template <class Chosen> INLINE int apply(const float* logits, int step, Chosen chosen) const {
    _Pragma("unroll 16") for (int i = thread(); i < MASK_WORDS; i += THREADS)
      room().mask[i] = mask ? __ldg(mask + i) : ~0u;
    if (thread() == 0) room().best = 0;
    if (record.history > 0) count(step, chosen);
    sync_workers();
    if (record.history > 0) copy<true>(logits);
    else copy<false>(logits);
    sync_workers();
    const int* biases = history + record.history;
    NO_UNROLL for (int i = thread(); i < record.biases; i += THREADS)
      atomicAdd(adjusted + biases[2 * i], __int_as_float(biases[2 * i + 1]));
    sync_workers();
    return greedy();
  }

 private:
  static INLINE Shared& room() { return *(Shared*)work_area(); }

  // Leaves an integer in each token's place: 1 if it was seen, and 2 more for each time that it is in the answer.
  template <class Chosen> INLINE void count(int step, Chosen chosen) const {
    NO_UNROLL for (int group = warp(); group < GROUPS; group += WARPS) store_four(adjusted + first_token(group), {});
    sync_workers();
    NO_UNROLL for (int i = thread(); i < record.history + step; i += THREADS) {
      int* count = (int*)adjusted + (i < record.history ? history[i] : chosen(i - record.history));
      if (i < record.prompt) atomicOr(count, 1);
      else atomicAdd(count, 2);
    }
  }

  INLINE float penalised(float x, int count) const {
    if (count == 0) return x;
    x = x > 0 ? x / record.repetition : x * record.repetition;
    return x - count / 2 * record.frequency - (count / 2 ? record.presence : 0);
  }

  template <bool COUNTED> INLINE void copy(const float* logits) const {
    NO_UNROLL for (int first = warp(); first < GROUPS; first += WARPS * GROUPS_AT_ONCE) {
      float x[GROUPS_AT_ONCE][4], counts[GROUPS_AT_ONCE][4];
      UNROLL for (int n = 0, group = first; n < GROUPS_AT_ONCE; n++, group += WARPS) {
        load_group(logits, group, x[n]);
        if (COUNTED) load_group(adjusted, group, counts[n]);
      }
      UNROLL for (int n = 0, group = first; n < GROUPS_AT_ONCE; n++, group += WARPS) {
        if (group >= GROUPS) break;
        u32 allowed = room().mask[first_token(group) / 32] >> lane() % 8 * 4;
        UNROLL for (int i = 0; i < 4; i++)
          x[n][i] = !(allowed >> i & 1) ? MASKED : COUNTED ? penalised(x[n][i], __float_as_int(counts[n][i])) : x[n][i];
        store_four(adjusted + first_token(group), x[n]);
      }
    }
  }

  INLINE int greedy() const {
    u64 key = 0;
    for_each_group(adjusted, [&](int group, float (&x)[4]) {
      UNROLL for (int i = 0, token = first_token(group); i < 4; i++, token++)
        if (VOCAB % GROUP == 0 || token < VOCAB) key = larger(key, winner_key(x[i], token));
    });
    key = lanes_winner<1, 32>(key);
    if (lane() == 0) atomicMax(&room().best, key);
    sync_workers();
    return winner_token(room().best);
  }
};

// Sampling, so that a run of sampled tokens takes one call. A block takes one row.
//
// It turns a draw into the same token as `kilnlm_runtime.generation.sampling`. Nothing is sorted: top-k, top-p and the
// draw each bisect for a threshold on the weights, and read only the groups of tokens that lie on both sides of it.
//
// Work area: Draw::Groups
#pragma once
#include "vocabulary.cuh"

// As abi.SamplingField. After it come a draw for each step, the history's tokens, and (token, float) biases.
struct SamplingRecord {
  float temperature, top_p, min_p, repetition, presence, frequency;
  int top_k, prompt, history, biases;
};
static_assert(sizeof(SamplingRecord) == 4 * SAMPLING_FIELDS);

struct Draw {
  static constexpr float LIGHTEST = 1e-30f;  // a weight below this counts as none. The heaviest is 1.

  struct Groups {
    float lightest[GROUPS], heaviest[GROUPS], totals[GROUPS];
    float sums[GROUPS];  // from the last `measure`
    float of_warp[WARPS];
  };

  float* weights;

  // `logits` may be the weights' own memory.
  INLINE void weigh(const float* logits, int best, float temperature) const {
    float largest = __ldcg(logits + best), slope = 1 / temperature;
    sync_workers();
    for_each_group(logits, [&](int group, float (&x)[4]) {
      UNROLL for (int i = 0; i < 4; i++) x[i] = fast_exp2((x[i] - largest) * slope * LOG2_E);
      store_four(weights + first_token(group), x);
      float heaviest = warp_magnitude(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])));
      float lightest = warp_least_magnitude(fminf(fminf(x[0], x[1]), fminf(x[2], x[3])));
      float total = lanes_sum<32>((x[0] + x[1]) + (x[2] + x[3]));
      if (lane() == 0)
        groups().lightest[group] = lightest, groups().heaviest[group] = heaviest, groups().totals[group] = total;
    });
    sync_workers();
  }

  // Only warp 0 gets the token.
  INLINE int token(const SamplingRecord& record, float draw) const {
    float before_min_p = record.top_k > 0 ? fmaxf(LIGHTEST, threshold(record.top_k, true)) : LIGHTEST;
    float floor = fmaxf(before_min_p, record.min_p), ceiling = 1, target = draw * sum_from(floor);
    if (record.top_p < 1 || (record.min_p > 0 && record.top_k > 0)) {  // the draw goes by rank, and not by token
      float needed = fmaxf(record.top_p * sum_from(before_min_p), 1), last = threshold(needed, false);
      if (last >= floor) {  // top-p cuts before min-p does, perhaps among equal weights
        float above = sum_above(last), equals = (int)((needed - above) / last * (1 - 0x1p-22f)) + 1;
        floor = last, target = draw * fminf(above + equals * last, sum_from(last));
      }
      floor = ceiling = fmaxf(threshold(fmaxf(target, 1), false), floor);
      target -= sum_above(floor);
    }
    return locate(floor, ceiling, target);
  }

 private:
  static INLINE Groups& groups() { return *(Groups*)work_area(); }
  static INLINE float between(float weight, float floor, float ceiling) {
    return weight >= floor && weight <= ceiling ? weight : 0;
  }

  // The sum, or the count, of the weights from `floor`, which is above 0, to `ceiling`. Leaves that of each group.
  static __device__ __noinline__ float measure(const float* weights, float floor, float ceiling, bool counting) {
    float all = 0;
    NO_UNROLL for (int first = warp(); first < GROUPS; first += THREADS) {
      int own = first + lane() * WARPS;
      float lightest = own < GROUPS ? groups().lightest[own] : 0, heaviest = own < GROUPS ? groups().heaviest[own] : 0;
      bool whole = lightest >= floor && heaviest <= ceiling;
      float sum = !whole ? 0 : counting ? GROUP : groups().totals[own];
      NO_UNROLL for (u32 cut = __ballot_sync(ALL_LANES, !whole && heaviest >= floor); cut;) {
        float x[GROUPS_AT_ONCE][4];
        int owners[GROUPS_AT_ONCE];  // the last is repeated, if there are too few
        UNROLL for (int n = 0; n < GROUPS_AT_ONCE; n++, cut &= cut - 1) {
          owners[n] = n == 0 || cut ? __ffs(cut) - 1 : owners[most(n - 1, 0)];
          load_four(weights + first_token(first + owners[n] * WARPS), x[n]);
        }
        UNROLL for (int n = 0; n < GROUPS_AT_ONCE; n++) {
          UNROLL for (int i = 0; i < 4; i++)
            x[n][i] = between(x[n][i], floor, ceiling), x[n][i] = counting ? x[n][i] > 0 : x[n][i];
          float part = lanes_sum<32>((x[n][0] + x[n][1]) + (x[n][2] + x[n][3]));
          if (lane() == owners[n]) sum = part;
        }
      }
      if (own < GROUPS) groups().sums[own] = sum;
      all += sum;
    }
    return block_sum(all, groups().of_warp);
  }

  INLINE float sum_from(float floor, bool counting = false) const { return measure(weights, floor, 1, counting); }
  INLINE float sum_above(float floor) const { return sum_from(__uint_as_float(__float_as_uint(floor) + 1)); }

  // The highest floor whose `sum_from` reaches `needed`, bit by bit: floats order as their bits do.
  INLINE float threshold(float needed, bool counting) const {
    u32 bits = 0;
    NO_UNROLL for (u32 bit = 1 << 29; bit; bit >>= 1)
      if (sum_from(__uint_as_float(bits | bit), counting) >= needed) bits |= bit;
    return __uint_as_float(bits);
  }

  // Among the weights from `floor` to `ceiling`, the token at which their running sum passes `target`.
  INLINE int locate(float floor, float ceiling, float target) const {
    measure(weights, floor, ceiling, false);
    if (warp() > 0) return 0;
    float left = fmaxf(target, 0);
    int first = GROUP * pass(GROUPS, left, [&](int group) { return groups().sums[group]; });
    return first + pass(GROUP, left, [&](int n) { return between(weights[first + n], floor, ceiling); });
  }

  // One warp finds the share in which `left` runs out, and leaves in it how far into that share it reaches.
  // The last share takes what rounding leaves over.
  template <class Share> static INLINE int pass(int count, float& left, Share share) {
    int found = 0;
    float rest = left;
    NO_UNROLL for (int first = 0; first < count && rest >= 0; first += 32) {
      float own = first + lane() < count ? share(first + lane()) : 0, through = own;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane() >= step) through += earlier;
      }
      float before = __shfl_up_sync(ALL_LANES, through, 1), at = lane() ? rest - before : rest;
      if (u32 reached = __ballot_sync(ALL_LANES, own > 0 && at >= 0))
        found = first + 31 - __clz(reached), left = __shfl_sync(ALL_LANES, at, 31 - __clz(reached));
      rest -= __shfl_sync(ALL_LANES, through, 31);
    }
    return found;
  }
};

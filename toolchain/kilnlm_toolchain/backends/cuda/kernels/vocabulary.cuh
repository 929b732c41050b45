// How a block goes through one row's logits: float[PADDED_VOCAB], in groups of four tokens for each lane of a warp.
#pragma once
#include "ring.cuh"

constexpr int GROUP = 128, GROUPS = PADDED_VOCAB / GROUP, GROUPS_AT_ONCE = 8;

INLINE int first_token(int group) { return group * GROUP + lane() * 4; }

// A group past the last reads that again. A load that may not happen would have ptxas hold its registers
// all through the kernel.
INLINE void load_group(const float* logits, int group, float (&x)[4]) {
  load_four(logits + first_token(min(group, GROUPS - 1)), x);
}

// Whole warps call use(group, x). Past the vocabulary's end, x is minus infinity.
template <class Use> INLINE void for_each_group(const float* logits, Use use) {
  NO_UNROLL for (int first = warp(); first < GROUPS; first += WARPS * GROUPS_AT_ONCE) {
    float x[GROUPS_AT_ONCE][4];
    UNROLL for (int n = 0, group = first; n < GROUPS_AT_ONCE; n++, group += WARPS) load_group(logits, group, x[n]);
    UNROLL for (int n = 0, group = first; n < GROUPS_AT_ONCE; n++, group += WARPS) {
      if (group >= GROUPS) break;
      UNROLL for (int i = 0; i < 4; i++)
        if (VOCAB % GROUP && first_token(group) + i >= VOCAB) x[n][i] = minus_infinity();
      use(group, x[n]);
    }
  }
}

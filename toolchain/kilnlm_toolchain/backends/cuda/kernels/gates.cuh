// The gates and the cap of `step.py`.
#pragma once
#include "state.cuh"

enum Gate { UNGATED, SILU, GELU, SIGMOID, IDENTITY, CLAMPED, EXACT_GELU, TANH, SQUARED_RELU };

// `x` times the sigmoid of `by`.
INLINE float times_sigmoid(float x, float by) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * by)); }

// Comparisons, since fminf would hide a NaN.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }

template <Gate GATE> INLINE float opened(float x) {
  if (GATE == IDENTITY) return x;
  if (GATE == SQUARED_RELU) return x < 0 ? 0 : x * x;
  if (GATE == EXACT_GELU) return 0.5f * x * (1 + erff(x * 0.70710678119f));
  if (GATE == TANH) return tanhf(x);
  if (GATE == SIGMOID) return times_sigmoid(1, x);
  if (GATE == GELU) return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x));
  if (GATE == CLAMPED) x = at_most(x, CLAMPED_LIMIT);
  return times_sigmoid(x, GATE == CLAMPED ? CLAMPED_SLOPE * x : x);
}

template <Gate GATE> INLINE float gated(float x, float up) {
  return opened<GATE>(x) * (GATE == CLAMPED ? 1 - at_most(-at_most(up, CLAMPED_LIMIT), CLAMPED_LIMIT) : up);
}

// A cap of 0 is none.
INLINE float capped(float x, float cap) { return cap ? cap * tanhf(x * (1 / cap)) : x; }

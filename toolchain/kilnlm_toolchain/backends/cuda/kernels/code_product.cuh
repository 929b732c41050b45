// One row times quantised weights, with no unpacking: the tensor cores take the bare codes, and the scales are
// applied to the sums. That takes under half of the instructions, and rounds no weight.
//
// One row leaves seven of an mma's columns free. So column c holds the inputs of the cth group of weights that
// share a scale, through SPANS spans that are STRIDE apart. Lane 4g + t ends with groups 2t and 2t + 1 of rows
// g and g + 8, and reads only their scales.
#pragma once
#include "panels.cuh"
#include "ring.cuh"

template <class Format, int STRIDE, class Panel> struct CodeProduct {
  using Codes = typename Format::Codes;
  using Scales = typename Format::Scales;
  static constexpr int GROUPS = SPAN / Scales::GROUP, SPANS = 8 / GROUPS;

  static INLINE void add(const u8* weights, const u8* panel, int first_span, float (&sums)[2]) {
    uint4 inputs = column(panel, first_span);
    float products[4], totals[4] = {};
    UNROLL for (int half = 0; half < 2 * SPANS; half++) {
      Half2 codes[PAIRS / 2];
      UNROLL for (int p = 0; p < PAIRS / 2; p++)
        codes[p] = Codes::raw(weights + half / 2 * STRIDE * Format::BYTES, half % 2, p / 4, p / 2 % 2, p % 2);
      float all[4] = {};
      mma_twice(all, codes, inputs);
      UNROLL for (int i = 0; i < 4; i++) {
        bool possible = GROUPS == 4 || half % 2 == i % 2;
        if (possible && (half == i % 2 * (GROUPS == 2) || half == half_of(2 * lane_quarter() + i % 2)))
          products[i] = all[i];
      }
    }
    const Half2 one = Half2::of(0x3c003c00), ones[8] = {one, one, one, one, one, one, one, one};
    mma_twice(totals, ones, inputs);

    int span = 2 * lane_quarter() / GROUPS * STRIDE;
    float back = item<float>(panel + Panel::PLANE_BYTES, first_span + span);
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = 0;
      UNROLL for (int e = 0; e < 2; e++) {
        int group = 2 * lane_quarter() % GROUPS + e;
        Float2 scale = Scales::exact(weights + span * Format::BYTES + Codes::BYTES, group, r);
        float product = products[2 * r + e] * Codes::unit(half_of(group));
        if (Codes::ZERO != 0) sum += scale.low * (product - Codes::ZERO * totals[e]);
        else sum += scale.low * product + scale.high * totals[e];
      }
      sums[r] += sum * back;
    }
  }

 private:
  // The half of a span that a group lies in. Both are counted through the spans.
  static INLINE int half_of(int group) { return group * 2 / GROUPS; }

  static INLINE uint4 column(const u8* panel, int first_span) {
    int half = half_of(lane_row());
    uint4 inputs = Panel::operand(panel, first_span + half / 2 * STRIDE, half % 2);
    return GROUPS == 2 || lane_quarter() / 2 == lane_row() % 2 ? inputs : uint4{};
  }
};

template <class Inputs> constexpr bool is_one_row_of_halves = false;
template <int SPANS> constexpr bool is_one_row_of_halves<Panel<Half2, 1, SPANS>> = true;

// A warp multiplies COUNT spans, STRIDE apart, by the panel in the work area: by their codes, where it can.
template <class Format, class Inputs, int COUNT, int STRIDE>
INLINE void multiply_spans(const u8* weights, int span, typename Inputs::Sums& sums) {
  if constexpr (is_one_row_of_halves<Inputs> && has_codes<Format> && COUNT % 4 == 0) {
    using Product = CodeProduct<Format, STRIDE, Inputs>;
    UNROLL for (int n = 0; n < COUNT * STRIDE; n += Product::SPANS * STRIDE)
      Product::add(weights + n * Format::BYTES, work_area(), span + n, sums.quarters);
  } else {
    UNROLL for (int n = 0; n < COUNT * STRIDE; n += STRIDE)
      Inputs::template multiply<Format>(weights + n * Format::BYTES, work_area(), span + n, sums);
  }
}

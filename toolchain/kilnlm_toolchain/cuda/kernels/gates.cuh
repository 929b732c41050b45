// The gates of `step.py`, and the op that multiplies by one.
#pragma once
#include "projection.cuh"

INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }

template <Gate GATE> INLINE float opened(float x) {
  if (GATE == IDENTITY) return x;
  if (GATE == SIGMOID) return sigmoid(x);
  return x * sigmoid(GATE == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x));
}

// out[0] = in[0] * gate(in[1]). A second input of width 1 applies to the whole row.
template <class Op> struct Multiply : TaskPerRow {
  static INLINE void run(Block& block, const Record& op, int task) {
    block.wait();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      const float* x = block.activation(op.in[0], Op::X_WIDTH, row) + Op::START;
      const float* by = block.activation(op.in[1], Op::BY_WIDTH, row);
      float* __restrict__ out = block.activation(op.out[0], Op::WIDTH, row);
      _Pragma("unroll 4") for (int i = thread(); i < Op::WIDTH; i += THREADS)
        out[i] = __ldcg(x + i) * opened<Op::GATE>(__ldcg(by + (Op::BY_WIDTH > 1 ? i : 0)));
    }
  }
};

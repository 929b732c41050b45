// What GEMV and GEMM share: a projection's parts, and what becomes of a finished sum.
//
// in[0]: x. norm[0]: its norm's weights. For each part (at most 3): matrix, bias and out.
// A gated projection has one part of two sides: matrix[0] is the gate, and matrix[1] what it opens.
#pragma once
#include "state.cuh"

enum Gate { UNGATED, SILU, GELU };

template <class Op> struct Projection {
  static constexpr int SPANS = ceil_div(Op::K, SPAN), SIDES = Op::GATE == UNGATED ? 1 : 2;

  static constexpr int outputs(int part) { return part == 0 ? Op::N0 : part == 1 ? Op::N1 : Op::N2; }
  static constexpr int tiles(int part) { return ceil_div(outputs(part), TILE); }

  // The parts are cut into groups of GROUP tiles, which are counted through.
  template <int GROUP> static constexpr int groups(int parts = 3) {
    return parts == 0 ? 0 : groups<GROUP>(parts - 1) + ceil_div(tiles(parts - 1), GROUP);
  }

  template <int GROUP> static INLINE void locate(int group, int& part, int& first_tile) {
    constexpr int ONE = groups<GROUP>(1), TWO = groups<GROUP>(2);
    part = Op::N1 == 0 || group < ONE ? 0 : Op::N2 == 0 || group < TWO ? 1 : 2;
    first_tile = (group - (part == 0 ? 0 : part == 1 ? ONE : TWO)) * GROUP;
  }

  // Calls `use` with a value of the matrix's format. Equal formats share their code.
  template <class Use> static INLINE void with_format(int matrix, Use use) {
    using First = typename Op::Format0;
    if (!same<First, typename Op::Format2> && matrix == 2) use(typename Op::Format2{});
    else if (!same<First, typename Op::Format1> && matrix == 1) use(typename Op::Format1{});
    else use(First{});
  }

  template <class Format>
  static INLINE const u8* tile_at(const Memory& memory, const Record& op, int matrix, int tile) {
    return memory.matrix(op.matrix[matrix]) + (u64)tile * (SPANS * Format::BYTES);
  }

  static INLINE float norm_scale(float squares) { return Op::NORM ? rsqrtf(squares / Op::K + Op::EPSILON) : 1; }

  // Four inputs from `column` on: clears the padding, adds to `squares`, and applies the norm's weights.
  static INLINE void weigh(float (&x)[4], const float (&weights)[4], int column, float& squares) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (Op::K % SPAN && column + i >= Op::K) x[i] = 0;
      if (Op::NORM) squares += x[i] * x[i], x[i] *= weights[i];
    }
  }

  // Output n of a part, from the sum of each side.
  static INLINE float value(const Memory& memory, const Record& op, int part, int n, float (&sums)[SIDES]) {
    UNROLL for (int side = 0; side < SIDES; side++)
      if (Op::BIAS && op.bias[part + side] != ABSENT) sums[side] += memory.vector(op.bias[part + side])[n];
    float x = sums[0];
    if (Op::GATE == UNGATED) return x;
    float slope = Op::GATE == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
    return __fdividef(x, 1 + fast_exp2(-LOG2_E * slope)) * sums[SIDES - 1];
  }
};

// ---- Where values go. `put` may raise a thread's `key`; if KEYS is set, `nominate` then gets the best.

template <class Op> struct ToActivation {
  static constexpr bool KEYS = false;
  INLINE void put(const Memory& memory, const Record& op, int part, int row, int n, float value, u64&) const {
    float* out = memory.activation(op.out[part], Projection<Op>::outputs(part), row) + n;
    // Each element is added to once, so the result is exact; but the thread need not wait for a load.
    if (Op::RESIDUAL) atomicAdd(out, value);
    else *out = value;
  }
  INLINE void nominate(int, u64) const {}
};

struct ToWinners {
  static constexpr bool KEYS = true;
  u64* winners;  // of row 0
  INLINE void put(const Memory&, const Record&, int, int, int n, float value, u64& key) const {
    key = larger(key, winner_key(value, n));
  }
  INLINE void nominate(int row, u64 key) const { atomicMax(winners + row, key); }
};

template <class Op> struct ToLogits {
  static constexpr bool KEYS = false;
  float* logits;
  int first_row;
  bool failed;  // TIMED_OUT, read as a float, is a NaN
  INLINE void put(const Memory&, const Record&, int, int row, int n, float value, u64&) const {
    logits[(u64)(row - first_row) * Op::N0 + n] = failed ? __int_as_float(TIMED_OUT) : value;
  }
  INLINE void nominate(int, u64) const {}
};

// What GEMV and GEMM share: a projection's parts, and what becomes of a finished sum.
//
// in[0]: x. norm[0]: its norm's weights. For each part (at most 3): matrix, bias and out.
// A gated projection has one part of two sides: matrix[0] is the gate, and matrix[1] what it opens, if it has that.
// The halves of a mixture of experts are projections too. The closing one has matrix[2], and a row of scratch memory
// for each choice lies between them. Each expert's rows are padded to whole tiles.
#pragma once
#include "gates.cuh"
#include "groups.cuh"

// For up to 8 rows, a norm's squares are always added in this order: each quad of a span to the same quad of the
// span that is so many earlier, then the quads by `lanes_sum`, and then these sums, from the first on.
constexpr int SQUARE_SUMS = THREADS / QUADS;

template <class Op> struct Projection {
  static constexpr int SPANS = ceil_div(Op::K, SPAN), SIDES = Op::SIDES;
  static constexpr int SPAN_BYTES = most(Op::Format0::BYTES, most(Op::Format1::BYTES, Op::Format2::BYTES));
  static constexpr int FIRST_MATRIX = Op::ROUTING == CLOSING ? 2 : 0;

  static constexpr int outputs(int part) { return part == 0 ? Op::N0 : part == 1 ? Op::N1 : Op::N2; }
  static constexpr int tiles(int part) { return ceil_div(outputs(part), TILE); }

  // Whether output n exists, of a part that is cut into groups of GROUP tiles.
  template <int GROUP> static INLINE bool has_output(int part, int n) {
    return (Op::N0 % (GROUP * TILE) | Op::N1 % (GROUP * TILE) | Op::N2 % (GROUP * TILE)) == 0 || n < outputs(part);
  }

  // The parts are cut into groups of GROUP tiles, which are counted through.
  template <int GROUP> static constexpr int groups(int parts = 3) {
    return parts == 0 ? 0 : groups<GROUP>(parts - 1) + ceil_div(tiles(parts - 1), GROUP);
  }

  // Those that are needed: a draft's head has only the first of the vocabulary, and the host takes its share of the last.
  template <int GROUP> static INLINE int needed_groups(const Memory& memory) {
    if (Op::BOUNDED) return min(groups<GROUP>(), ceil_div(memory.control().vocabulary, GROUP * TILE));
    return groups<GROUP>() - (SPLIT ? groups<GROUP>() * memory.host_share / SHARE_UNITS : 0);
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

  // The same with the formats of a part's first and last side.
  template <class Use> static INLINE void with_sides(int part, Use use) {
    if constexpr (SIDES == 2) use(typename Op::Format0{}, typename Op::Format1{});
    else with_format(part, [&](auto format) { use(format, format); });
  }

  template <class Format>
  static INLINE const u8* tile_at(const Memory& memory, const PlacedOp& op, int matrix, int tile, int expert = 0) {
    constexpr u64 TILE_BYTES = SPANS * Format::BYTES;
    u32 place = op.matrix[FIRST_MATRIX + matrix];
    if (SPLIT && Op::ROUTING != DENSE)
      return global(memory.placed(place).expert(expert, tiles(0) * TILE_BYTES)) + tile * TILE_BYTES;
    return memory.matrix(place) + (expert * tiles(0) + tile) * TILE_BYTES;
  }

  static INLINE u64 tile_bytes(int matrix) {
    return SPANS * (matrix == 0 ? Op::Format0::BYTES : matrix == 1 ? Op::Format1::BYTES : Op::Format2::BYTES);
  }

  static INLINE const float* input(const Memory& memory, const PlacedOp& op, int row) {
    return memory.activation(Op::ROUTING == CLOSING ? EXPERT_HIDDEN_AT / ALIGNMENT : (u32)op.in[0], Op::K, row);
  }

  static INLINE float* output(const Memory& memory, const PlacedOp& op, int part, int row) {
    constexpr u32 SCRATCH = (Op::ROUTING == OPENING ? EXPERT_HIDDEN_AT : EXPERT_OUTPUTS_AT) / ALIGNMENT;
    return memory.activation(Op::ROUTING == DENSE ? (u32)op.out[part] : SCRATCH, outputs(part), row);
  }

  // By a fetching warp. These weights would otherwise come from memory just when they are needed.
  static INLINE void prefetch_norm(const Memory& memory, const PlacedOp& op) {
    if (Op::NORM) prefetch_lines(memory.vector(op.norm[0]), 4 * Op::K);
  }

  static INLINE float norm_scale(float squares) {
    return Op::NORM ? rsqrtf(squares * (1.0f / Op::K) + Op::EPSILON) : 1;
  }

  // Four inputs from `column` on: clears the padding, adds to `squares`, and applies the norm's weights.
  static INLINE void weigh(float (&x)[4], const float (&weights)[4], int column, float& squares) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (Op::K % SPAN && column + i >= Op::K) x[i] = 0;
      if (Op::NORM) squares = fmaf(x[i], x[i], squares), x[i] *= weights[i];
    }
  }

  static INLINE float bias(const Memory& memory, const PlacedOp& op, int matrix, int n, int expert) {
    u32 place = op.bias[FIRST_MATRIX + matrix];
    return place == ABSENT ? 0 : __ldg(memory.vector(place) + expert * Op::N0 + n);
  }

  // Output n of a part, from the sum of each side.
  static INLINE float value(const Memory& memory, const PlacedOp& op, int part, int n, float (&sums)[SIDES],
                            int expert = 0) {
    UNROLL for (int side = 0; Op::BIAS && side < SIDES; side++) sums[side] += bias(memory, op, part + side, n, expert);
    if (Op::GATE == UNGATED) return capped(sums[0], Op::CAP);
    return SIDES == 1 ? opened<Op::GATE>(sums[0]) : gated<Op::GATE>(sums[0], sums[SIDES - 1]);
  }
};

// Where the values go. The head's `put` also raises a thread's `key`, and `nominate` gets the best.
template <class Op, bool HEAD = Op::HEAD> struct Sink {
  const Block& block;
  const PlacedOp& op;

  INLINE float* row(int part, int row) const { return Projection<Op>::output(block, op, part, row); }

  static INLINE void put(float* row, int n, float value, u64&) {
    // Each element is added to once, so the result is exact; but the thread need not wait for a load.
    if (Op::RESIDUAL) atomicAdd(row + n, value);
    else row[n] = value;
  }
};

template <class Op> struct Sink<Op, true> {
  float* logits = nullptr;  // unless only the greedy choice is wanted
  int first_row = 0, stride = 0, vocabulary = 0;

  INLINE Sink(const Block& block, const PlacedOp&) {
    const Control& control = block.control();
    if (Op::BOUNDED) vocabulary = control.vocabulary;
    if (control.result == LOGITS) logits = (float*)block.output, first_row = control.skip, stride = VOCAB;
    else if (!Op::BOUNDED && !control.is_plain())
      logits = block.logits(0), first_row = block.first_row, stride = 2 * PADDED_VOCAB;
  }

  INLINE float* row(int, int row) const { return logits + (u64)(row - first_row) * stride; }

  INLINE void put(float* row, int n, float value, u64& key) const {
    if (logits) row[n] = value;
    if (!Op::BOUNDED || n < vocabulary) key = larger(key, winner_key(value, n));
  }
};

INLINE void nominate(const Memory& memory, int row, u64 key) {
  if (key) atomicMax(memory.winners() + row, key);
}

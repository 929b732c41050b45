// A projection of many rows: `prepare_inputs`, then a GEMM whose blocks take 8 tiles of weights.
//
// Scratch, in the state: float[CHUNK] factors that each row's sums still need, then the rows.
//   For the tensor cores: 16-bit [span][row / 8][half][row % 8][32 columns], which is the order of B operands.
//   For f32: float[row][padded K].
// Weights go to shared memory as they are packed, and are expanded from there or on the way: no GEMM
// needs scratch memory for them. In a gated projection, even tiles are the gate's and odd ones the other's.
#pragma once
#include "projection.cuh"

constexpr int GEMM_THREADS = 256, GEMM_TILES = 8;

INLINE float* row_factors(const Memory& memory) { return (float*)(memory.state + memory.control().gemm_scratch_at); }
INLINE u8* gemm_input(const Memory& memory) { return (u8*)(row_factors(memory) + CHUNK); }

// A block takes one row.
template <class Op> INLINE void prepare_inputs(const Memory& memory, const Record& op) {
  using P = Projection<Op>;
  using Pair = typename Op::Pair;
  constexpr int ROW_QUADS = P::SPANS * QUADS;
  int row = blockIdx.y;
  u8* rows = gemm_input(memory);
  auto load = [&](int quad, float (&x)[4], float& squares) {
    float weights[4] = {};
    if (Op::NORM) load_four_weights(memory.vector(op.norm[0]) + quad * 4, weights);
    load_four(memory.activation(op.in[0], Op::K, row) + quad * 4, x);
    P::weigh(x, weights, quad * 4, squares);
  };
  float x[4], largest = 0, squares = 0, into = 1, back = 1;
  if constexpr (same<Pair, Half2>) {
    _Pragma("unroll 4") for (int quad = threadIdx.x; quad < ROW_QUADS; quad += THREADS) {
      load(quad, x, squares);
      UNROLL for (int i = 0; i < 4; i++) largest = fmaxf(largest, fabsf(x[i]));
    }
    HalfRange range(block_reduce<true>(largest, (float*)shared));
    into = range.into, back = range.back, squares = 0;
  }
  _Pragma("unroll 4") for (int quad = threadIdx.x; quad < ROW_QUADS; quad += THREADS) {
    load(quad, x, squares);
    UNROLL for (int i = 0; i < 4; i++) x[i] *= into;
    if constexpr (same<Pair, Float2>) {
      store_four((float*)rows + (row * ROW_QUADS + quad) * 4, x);
    } else {
      int operand = (quad / QUADS * (CHUNK / 8) + row / 8) * 2 + quad / 8 % 2;
      ((uint2*)rows)[operand * 64 + row % 8 * 8 + quad % 8] = rounded_four<Pair>(x);
    }
  }
  if (Op::NORM) squares = block_reduce(squares, (float*)shared);
  if (threadIdx.x == 0) row_factors(memory)[row] = back * P::norm_scale(squares);
}

// The block's share of the weights. Its tiles are numbered from 0 to GEMM_TILES.
template <class Op> struct GemmTiles {
  using P = Projection<Op>;
  static constexpr int SIDES = P::SIDES;
  int part, first_tile;

  INLINE GemmTiles() { P::template locate<GEMM_TILES / SIDES>(blockIdx.y, part, first_tile); }

  // Past the matrix's end, the last tile is read again, and its sums are dropped.
  template <class Format> INLINE const u8* weights(const Memory& memory, const Record& op, int tile) const {
    int in_matrix = min(first_tile + tile / SIDES, P::tiles(part) - 1);
    return P::template tile_at<Format>(memory, op, part + tile % SIDES, in_matrix);
  }

  // Calls `use` with the formats of the even and the odd tiles.
  template <class Use> INLINE void with_formats(Use use) const {
    if constexpr (SIDES == 2) use(typename Op::Format0{}, typename Op::Format1{});
    else P::with_format(part, [&](auto format) { use(format, format); });
  }

  // Takes the sums of one row of weights in an even tile and in the next.
  template <class Sink>
  INLINE void finish(const Memory& memory, const Record& op, int tile, int tile_row, int row, float factor,
                     float even, float odd, Sink sink, u64& key) const {
    UNROLL for (int i = 0; i < 2 / SIDES; i++) {
      float sums[SIDES] = {(i ? odd : even) * factor};
      if constexpr (SIDES == 2) sums[1] = odd * factor;
      int n = (first_tile + tile / SIDES + i) * TILE + tile_row;
      if (n < P::outputs(part)) sink.put(memory, op, part, row, n, P::value(memory, op, part, n, sums), key);
    }
  }
};

// On the tensor cores (sm_80). A warp takes 2 tiles and half of the block's Op::GEMM_ROWS rows.
// Shared memory: STAGES stages, each one span of every tile and then of every row.
template <class Op> struct TensorGemm {
  using P = Projection<Op>;
  using Pair = typename Op::Pair;
  static constexpr int ROWS = Op::GEMM_ROWS, OPERANDS = ROWS / 16, STAGES = Op::STAGES;
  static constexpr int TILE_BYTES = most(Op::Format0::BYTES, most(Op::Format1::BYTES, Op::Format2::BYTES));
  static constexpr int INPUT_BYTES = ROWS * SPAN * 2, STAGE_BYTES = GEMM_TILES * TILE_BYTES + INPUT_BYTES;
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  template <class Sink> static INLINE void run(const Memory& memory, const Record& op, int skip, Sink sink) {
    int first_row = blockIdx.x * ROWS, rows = memory.control().rows;
    if (first_row + ROWS <= skip) return;
    GemmTiles<Op> tiles;
    float sums[2][OPERANDS][4] = {};
    tiles.with_formats([&](auto even, auto odd) {
      multiply<decltype(even), decltype(odd)>(memory, op, tiles, first_row, sums);
    });
    const float* factors = row_factors(memory);
    UNROLL for (int n = 0; n < 2 * OPERANDS; n++) {
      int row = first_row + (warp() / 4 * OPERANDS + n / 2) * 8 + 2 * lane_quarter() + n % 2;
      bool wanted = row >= skip && row < rows;
      u64 key = 0;
      UNROLL for (int r = 0; r < 2; r++)
        if (wanted)
          tiles.finish(memory, op, warp() % 4 * 2, lane_row() + 8 * r, row, __ldg(factors + row),
                       sums[0][n / 2][2 * r + n % 2], sums[1][n / 2][2 * r + n % 2], sink, key);
      if (Sink::KEYS && (key = lanes_winner<4, 32>(key)) && lane_row() == 0) sink.nominate(row, key);
    }
  }

 private:
  template <class Even, class Odd>
  static INLINE void multiply(const Memory& memory, const Record& op, const GemmTiles<Op>& tiles, int first_row,
                              float (&sums)[2][OPERANDS][4]) {
    // Each warp fetches one tile.
    const u8* weights = warp() % 2 ? tiles.template weights<Odd>(memory, op, warp())
                                   : tiles.template weights<Even>(memory, op, warp());
    int span_bytes = warp() % 2 ? Odd::BYTES : Even::BYTES;
    const u8* inputs = gemm_input(memory) + first_row * SPAN * 2;
    auto start_stage = [&](int span) {
      u8* stage = shared + span % STAGES * STAGE_BYTES;
      if (span < P::SPANS) {
        UNROLL for (int n = 0, i = lane() * 16; n < ceil_div(most(Even::BYTES, Odd::BYTES), 512); n++, i += 512)
          if (i < span_bytes) start_copy(stage + warp() * TILE_BYTES + i, weights + span * span_bytes + i);
        UNROLL for (int n = 0, i = threadIdx.x * 16; n < INPUT_BYTES / (GEMM_THREADS * 16); n++, i += GEMM_THREADS * 16)
          start_copy(stage + GEMM_TILES * TILE_BYTES + i, inputs + span * (CHUNK * SPAN * 2) + i);
      }
      close_copy_group();
    };
    UNROLL for (int span = 0; span < STAGES - 1; span++) start_stage(span);
    NO_UNROLL for (int span = 0; span < P::SPANS; span++) {
      await_copy_groups<STAGES - 2>();
      __syncthreads();
      start_stage(span + STAGES - 1);
      const u8* stage = shared + span % STAGES * STAGE_BYTES;
      const u8* operands = stage + GEMM_TILES * TILE_BYTES + warp() / 4 * (INPUT_BYTES / 2);
      Pair w[2][PAIRS];
      Even::unpack(stage + warp() % 4 * 2 * TILE_BYTES, w[0]);
      Odd::unpack(stage + (warp() % 4 * 2 + 1) * TILE_BYTES, w[1]);
      UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int n = 0; n < OPERANDS; n++) {
          uint4 b = item<uint4>(operands, (2 * n + half) * 32 + lane());
          UNROLL for (int tile = 0; tile < 2; tile++) mma_twice(sums[tile][n], w[tile] + 8 * half, b);
        }
      }
    }
  }
};

// A tiled SGEMM, for any GPU. A thread takes one row of each tile, and 4 of the block's 64 rows.
// Shared memory: one span of the weights, expanded exactly to float[8 * TILE][STRIDE], then float[64][STRIDE].
template <class Op> struct FloatGemm {
  using P = Projection<Op>;
  static constexpr int ROWS = 64, STRIDE = SPAN + 4, BYTES = (GEMM_TILES * TILE + ROWS) * STRIDE * 4;

  template <class Sink> static INLINE void run(const Memory& memory, const Record& op, int skip, Sink sink) {
    int first_row = blockIdx.x * ROWS, rows = memory.control().rows;
    if (first_row + ROWS <= skip) return;
    GemmTiles<Op> tiles;
    int tile_row = threadIdx.x % TILE, own_rows = threadIdx.x / TILE * 4;
    float sums[4][GEMM_TILES] = {};
    const u8* all_inputs = gemm_input(memory);
    NO_UNROLL for (int span = 0; span < P::SPANS; span++) {
      __syncthreads();
      stage(memory, op, tiles, all_inputs, first_row, span);
      __syncthreads();
      _Pragma("unroll 2") for (int k = 0; k < SPAN; k += 4) {
        UNROLL for (int tile = 0; tile < GEMM_TILES; tile++) {
          float4 w = *(const float4*)(weights() + (tile * TILE + tile_row) * STRIDE + k);
          UNROLL for (int i = 0; i < 4; i++) {
            float4 x = *(const float4*)(inputs() + (own_rows + i) * STRIDE + k);
            sums[i][tile] = fmaf(w.x, x.x, fmaf(w.y, x.y, fmaf(w.z, x.z, fmaf(w.w, x.w, sums[i][tile]))));
          }
        }
      }
    }
    const float* factors = row_factors(memory);
    UNROLL for (int i = 0; i < 4; i++) {
      int row = first_row + own_rows + i;
      u64 key = 0;
      UNROLL for (int tile = 0; tile < GEMM_TILES; tile += 2)
        if (row >= skip && row < rows)
          tiles.finish(memory, op, tile, tile_row, row, __ldg(factors + row),
                       sums[i][tile], sums[i][tile + 1], sink, key);
      if (Sink::KEYS && (key = lanes_winner<1, TILE>(key)) && tile_row == 0) sink.nominate(row, key);
    }
  }

 private:
  static INLINE float* weights() { return (float*)shared; }
  static INLINE float* inputs() { return weights() + GEMM_TILES * TILE * STRIDE; }

  static INLINE void stage(const Memory& memory, const Record& op, const GemmTiles<Op>& tiles,
                           const u8* all_inputs, int first_row, int span) {
    Float2 w[PAIRS];
    P::with_format(tiles.part + warp() % P::SIDES, [&](auto format) {
      using Format = decltype(format);
      Format::unpack(tiles.template weights<Format>(memory, op, warp()) + span * Format::BYTES, w);
    });
    UNROLL for (int p = 0; p < PAIRS; p++)
      *(float2*)(weights() + (warp() * TILE + pair_row(p)) * STRIDE + pair_column(p)) = {w[p].low, w[p].high};
    UNROLL for (int n = 0, i = threadIdx.x; n < ROWS * 16 / GEMM_THREADS; n++, i += GEMM_THREADS)
      *(float4*)(inputs() + i / 16 * STRIDE + i % 16 * 4) =
          item<float4>(all_inputs, ((first_row + i / 16) * P::SPANS + span) * 16 + i % 16);
  }
};

template <class Op> using Gemm = either<same<typename Op::Pair, Float2>, FloatGemm<Op>, TensorGemm<Op>>;

// The small ops, whose tasks each lie within a row. `Op` holds the constants that `source.py` writes.
#pragma once
#include "block.cuh"
#include "gates.cuh"

// matrix[0]: the table. out[0]: the residual stream.
template <class Op> struct Embed : TaskPerRow {
  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    constexpr int SPANS = ceil_div(Op::WIDTH, SPAN);
    using Format = typename Op::Format;
    block.wait();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      int token = __ldcg(block.tokens() + row);
      if (TOKEN_IDS > VOCAB && token >= VOCAB) token -= VOCAB;  // LongRope's mark
      if (token < 0 || token >= Op::VOCAB) token = 0;  // only after a timeout
      const u8* tile = block.matrix(op.matrix[0]) + (u64)(token / TILE) * SPANS * Format::BYTES;
      float* out = block.activation(op.out[0], Op::WIDTH, row);
      NO_UNROLL for (int span = thread() / 32; span < SPANS; span += WARPS) {
        Float2 w[PAIRS];
        Format::unpack(tile + span * Format::BYTES, w);
        UNROLL for (int p = 0; p < PAIRS; p++)
          if (pair_row(p) == token % TILE)
            *(float2*)(out + span * SPAN + pair_column(p)) = {w[p].low * Op::SCALE, w[p].high * Op::SCALE};
      }
    }
  }
};

// norm[0]: the frequencies. norm[1]: those for long texts. out[0]: their cosines, then their sines.
template <class Op> struct Rotation : TaskPerRow {
  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    block.wait();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      float* out = block.activation(op.out[0], Op::WIDTH, row);
      float position = block.positions()[row] + block.step;
      bool is_long = Op::SHORT_CONTEXT && (position >= Op::SHORT_CONTEXT || __ldcg(block.tokens() + row) >= VOCAB);
      NO_UNROLL for (int i = thread(); i < Op::WIDTH / 2; i += THREADS) {
        // sincosf would keep a table on the stack for large angles.
        double turns = position * block.vector(op.norm[is_long])[i] * 0.15915494309189535;
        float sine, cosine;
        sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
        out[i] = cosine * Op::MAGNITUDE;
        out[Op::WIDTH / 2 + i] = sine * Op::MAGNITUDE;
      }
    }
  }
};

// out[0] gets norm(in[0]), or adds it, and is then scaled by bias[0]. A task is a run of as many elements as the
// norm has weights, which are norm[0].
template <class Op> struct AddNorm : Stage {
  static constexpr int WORK_BYTES = WARPS * sizeof(float), RUNS = Op::WIDTH / Op::RUN;

  static INLINE int tasks(const Block& block, const PlacedOp&) { return block.rows() * RUNS; }

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    constexpr int EACH = ceil_div(Op::RUN, THREADS);
    float weights[EACH], factor = Op::SCALED ? *block.vector(op.bias[0]) : 1;
    UNROLL for (int n = 0; n < EACH; n++) weights[n] = block.vector(op.norm[0])[min(n * THREADS + thread(), Op::RUN - 1)];
    block.wait();
    NO_UNROLL for (; task < tasks(block, op); task += block.blocks) {
      int row = block.first_row + task / RUNS, start = task % RUNS * Op::RUN;
      float *out = block.activation(op.out[0], Op::WIDTH, row) + start, x[EACH], before[EACH], squares = 0;
      UNROLL for (int n = 0, i = thread(); n < EACH; n++, i += THREADS) {
        x[n] = i < Op::RUN ? __ldcg(block.activation(op.in[0], Op::WIDTH, row) + start + i) : 0;
        before[n] = Op::RESIDUAL && i < Op::RUN ? __ldcg(out + i) : 0;
      }
      UNROLL for (int n = 0; n < EACH; n++) squares += x[n] * x[n];
      float scale = rsqrtf(block_sum(squares, (float*)work_area()) / Op::RUN + Op::EPSILON);
      UNROLL for (int n = 0, i = thread(); n < EACH; n++, i += THREADS)
        if (i < Op::RUN) out[i] = (before[n] + x[n] * weights[n] * scale) * factor;
    }
  }
};

// out[0] = in[0] from element `window` on, times gate(in[1]). A second input of width 1 applies to the whole row.
template <class Op> struct Multiply : Stage {
  static constexpr int EACH = 4, RUNS = ceil_div(Op::WIDTH, EACH * THREADS);

  static INLINE int tasks(const Block& block, const PlacedOp&) { return block.rows() * RUNS; }

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    block.wait();
    NO_UNROLL for (; task < tasks(block, op); task += block.blocks) {
      int row = block.first_row + task / RUNS, first = task % RUNS * EACH * THREADS + thread();
      float x[EACH], by[EACH];
      UNROLL for (int n = 0; n < EACH; n++) {
        int i = min(first + n * THREADS, Op::WIDTH - 1);
        x[n] = __ldcg(block.activation(op.in[0], Op::X_WIDTH, row) + op.window + i);
        by[n] = __ldcg(block.activation(op.in[1], Op::BY_WIDTH, row) + (Op::BY_WIDTH > 1 ? i : 0));
      }
      UNROLL for (int n = 0, i = first; n < EACH; n++, i += THREADS)
        if (i < Op::WIDTH) block.activation(op.out[0], Op::WIDTH, row)[i] = x[n] * opened<Op::GATE>(by[n]);
    }
  }
};

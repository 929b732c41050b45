// The ops that have one task for each row. `Op` holds the constants that `source.py` writes.
#pragma once
#include "block.cuh"

// matrix[0]: the table. out[0]: the residual stream.
template <class Op> struct Embed : TaskPerRow {
  static INLINE void run(Block& block, const Record& op, int task) {
    constexpr int SPANS = ceil_div(Op::WIDTH, SPAN);
    using Format = typename Op::Format;
    block.wait();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      int token = __ldcg(block.tokens() + row);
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

// norm[0]: the frequencies. out[0]: their cosines, then their sines.
template <class Op> struct Rotation : TaskPerRow {
  static INLINE void run(Block& block, const Record& op, int task) {
    block.wait();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      float* out = block.activation(op.out[0], Op::WIDTH, row);
      float position = block.positions()[row] + block.step;
      NO_UNROLL for (int i = thread(); i < Op::WIDTH / 2; i += THREADS) {
        // sincosf would keep a table on the stack for large angles.
        double turns = position * block.vector(op.norm[0])[i] * 0.15915494309189535;
        float sine, cosine;
        sincospif(2 * (float)(turns - rint(turns)), &sine, &cosine);
        out[i] = cosine * Op::MAGNITUDE;
        out[Op::WIDTH / 2 + i] = sine * Op::MAGNITUDE;
      }
    }
  }
};

// out[0] += norm(in[0]), with the weights norm[0].
template <class Op> struct AddNorm : TaskPerRow {
  static constexpr int WORK_BYTES = WARPS * sizeof(float);

  static INLINE void run(Block& block, const Record& op, int task) {
    constexpr int EACH = ceil_div(Op::WIDTH, THREADS);
    block.wait();
    NO_UNROLL for (int row = block.first_row + task; row < block.end_row; row += block.blocks) {
      float x[EACH], squares = 0;
      UNROLL for (int n = 0, i = thread(); n < EACH; n++, i += THREADS) {
        x[n] = i < Op::WIDTH ? __ldcg(block.activation(op.in[0], Op::WIDTH, row) + i) : 0;
        squares += x[n] * x[n];
        if (i < Op::WIDTH) x[n] *= block.vector(op.norm[0])[i];
      }
      float scale = rsqrtf(block_sum(squares, (float*)work_area()) / Op::WIDTH + Op::EPSILON);
      UNROLL for (int n = 0, i = thread(); n < EACH; n++, i += THREADS)
        if (i < Op::WIDTH) atomicAdd(block.activation(op.out[0], Op::WIDTH, row) + i, x[n] * scale);
    }
  }
};

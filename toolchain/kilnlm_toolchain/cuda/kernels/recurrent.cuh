// The ops that carry a state from each position of a sequence to the next. A thread keeps its part of a slot's
// state in registers, and takes it through the rows in order.
//
//     convolution:  float[earlier position, oldest first][channel]
#pragma once
#include "gates.cuh"

// Calls `use(row)` for each row, with `held` being the COUNT floats from `first` on, STRIDE apart, of its slot's state.
template <int COUNT, int STRIDE, class Use>
INLINE void for_each_position(const Block& block, const Record& op, int first, float (&held)[COUNT], Use use) {
  NO_UNROLL for (int row = block.first_row; row < block.end_row;) {
    int slot = block.slots()[row];
    u32 page = block.pages(block.pool, op.cache, slot)[0];
    page = min(max(page, block.pool.pool_start), block.pool.pool_end - op.page_units);
    float* state = (float*)(block.state + (u64)page * UNIT + op.page_offset) + first;
    bool begun = block.positions()[row] + block.step > 0;
    UNROLL for (int n = 0; n < COUNT; n++) held[n] = begun ? __ldcg(state + n * STRIDE) : 0;
    NO_UNROLL do use(row++);
    while (row < block.end_row && block.slots()[row] == slot && block.positions()[row] > 0);
    UNROLL for (int n = 0; n < COUNT; n++) __stcg(state + n * STRIDE, held[n]);
  }
}

// A thread takes a channel. in[0]: x. norm[0]: the weights.
template <class Op> struct Convolve : Stage {
  static INLINE int tasks(const Block&) { return ceil_div(Op::WIDTH, THREADS); }

  static INLINE void run(Block& block, const Record& op, int task) {
    block.wait();
    NO_UNROLL for (int channel = task * THREADS + thread(); channel < Op::WIDTH; channel += block.blocks * THREADS) {
      float weights[Op::TAPS], earlier[Op::TAPS - 1];
      UNROLL for (int tap = 0; tap < Op::TAPS; tap++)
        weights[tap] = block.vector(op.norm[0])[tap * Op::WIDTH + channel];
      for_each_position<Op::TAPS - 1, Op::WIDTH>(block, op, channel, earlier, [&](int row) {
        float x = __ldcg(block.activation(op.in[0], Op::WIDTH, row) + channel), sum = x * weights[Op::TAPS - 1];
        UNROLL for (int tap = 0; tap < Op::TAPS - 1; tap++) sum += earlier[tap] * weights[tap];
        UNROLL for (int tap = 0; tap < Op::TAPS - 2; tap++) earlier[tap] = earlier[tap + 1];
        earlier[Op::TAPS - 2] = x;
        block.activation(op.out[0], Op::WIDTH, row)[channel] = opened<Op::GATE>(sum);
      });
    }
  }
};

// The ops that carry a state from each position of a sequence to the next. A thread keeps its part of a slot's
// state in registers, and takes it through the rows in order.
//
//     convolution:  float[earlier position, oldest first][channel]
//     delta rule:   float[head][value element][key element]
#pragma once
#include "block.cuh"
#include "gates.cuh"

// Rows of one slot that follow each other.
struct Run {
  int first, end;
  float* state;
  bool begun;  // else the state holds another sequence's values
};

// A state is cut into PARTS. If those leave blocks idle, the slots are shared out too.
template <int PARTS> struct Recurrence : Stage {
  static INLINE int shares(const Block& block) { return min(block.rows(), max(1, block.blocks / PARTS)); }
  static INLINE int tasks(const Block& block, const PlacedOp&) { return PARTS * shares(block); }

  // The whole block calls use(part, run). Earlier steps wrote the state, so `use` may load it before it waits.
  template <class Use> static INLINE void for_each_run(Block& block, const PlacedOp& op, int task, Use use) {
    NO_UNROLL for (; task < tasks(block, op); task += block.blocks) {
      NO_UNROLL for (int row = block.first_row, end; row < block.end_row; row = end) {
        int slot = block.slots()[row];
        bool begun = block.positions()[row] + block.step > 0;
        end = run_end(block, row + 1, slot);
        if (slot % shares(block) != task / PARTS) continue;
        u32 page = block.pages(block.pool, op.cache, slot)[0];
        page = min(max(page, block.pool.pool_start), block.pool.pool_end - op.page_units);
        use(task % PARTS, Run{row, end, (float*)(block.state + (u64)page * UNIT + op.page_offset), begun});
      }
    }
    block.wait();  // a block that had no run may not arrive early
  }

 private:
  static INLINE int run_end(const Block& block, int from, int slot) {
    NO_UNROLL for (;; from += 32) {
      int row = from + lane();
      bool ends = row >= block.end_row || block.slots()[row] != slot || block.positions()[row] == 0;
      if (u32 lanes = __ballot_sync(ALL_LANES, ends)) return from + __ffs(lanes) - 1;
    }
  }
};

// A thread takes a channel. in[0]: x. norm[0]: the weights.
template <class Op> struct Convolve : Recurrence<ceil_div(Op::WIDTH, THREADS)> {
  static constexpr int KEPT = Op::TAPS - 1, BATCH = least(Op::ROWS, 16);

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    Convolve::for_each_run(block, op, task, [&](int part, const Run& run) {
      bool real = part * THREADS + thread() < Op::WIDTH;
      int channel = min(part * THREADS + thread(), Op::WIDTH - 1);
      float weights[Op::TAPS], earlier[KEPT];
      UNROLL for (int tap = 0; tap < Op::TAPS; tap++) weights[tap] = block.vector(op.norm[0])[tap * Op::WIDTH + channel];
      UNROLL for (int tap = 0; tap < KEPT; tap++) earlier[tap] = run.begun ? __ldcg(run.state + tap * Op::WIDTH + channel) : 0;
      block.wait();
      if (!real) return;
      NO_UNROLL for (int first = run.first; first < run.end; first += BATCH) {
        float x[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++)
          x[n] = __ldcg(block.activation(op.in[0], Op::WIDTH, min(first + n, run.end - 1)) + channel);
        UNROLL for (int n = 0; n < BATCH; n++) {
          if (first + n >= run.end) break;
          float sum = x[n] * weights[KEPT];
          UNROLL for (int tap = 0; tap < KEPT; tap++) sum = fmaf(earlier[tap], weights[tap], sum);
          UNROLL for (int tap = 0; tap < KEPT; tap++) earlier[tap] = tap + 1 < KEPT ? earlier[tap + 1] : x[n];
          block.activation(op.out[0], Op::WIDTH, first + n)[channel] = opened<Op::GATE>(sum);
        }
      }
      UNROLL for (int tap = 0; tap < KEPT; tap++) __stcg(run.state + tap * Op::WIDTH + channel, earlier[tap]);
    });
  }
};

// A part is 32 of a head's value elements. A crew of 8 lanes has one of them, and a lane every eighth quad of its
// key elements. So a position takes no barrier, only two sums over a crew.
//
// in[0..2]: qkv, decays and strengths. bias[0..1]: the rates, and the decays' biases. out[0]: what the queries read.
// Work area: Position[BATCH]
template <class Op> struct DeltaRule : Recurrence<Op::HEADS * ceil_div(Op::SIZE, 32)> {
  static constexpr int SIZE = Op::SIZE, CREW = 8, EACH = ceil_div(SIZE, 32), BATCH = least(Op::ROWS, EACH > 4 ? 16 : 32);
  static_assert(THREADS == 32 * CREW && SIZE % 4 == 0);

  struct alignas(16) Position { float query[32 * EACH], key[32 * EACH], values[32], decay, strength; };
  static constexpr int WORK_BYTES = BATCH * sizeof(Position);

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    DeltaRule::for_each_run(block, op, task, [&](int part, const Run& run) {
      int head = part / EACH, first_element = part % EACH * 32, element = first_element + thread() / CREW;
      float *kept = run.state + (head * SIZE + element) * SIZE + own_keys(), state[EACH][4] = {};
      auto is_kept = [&](int n) { return SIZE % 32 == 0 || (element < SIZE && 32 * n + own_keys() < SIZE); };
      UNROLL for (int n = 0; n < EACH; n++)
        if (run.begun && is_kept(n)) load_four(kept + 32 * n, state[n]);
      float rate = block.vector(op.bias[0])[head], bias = block.vector(op.bias[1])[head];

      NO_UNROLL for (int first = run.first; first < run.end; first += BATCH) {
        int rows = min(BATCH, run.end - first);
        block.wait();
        NO_UNROLL for (int i = thread() / 32; i < rows; i += WARPS)
          stage(block, op, first + i, head, first_element, rate, bias, positions()[i]);
        sync_workers();
        _Pragma("unroll 2") for (int i = 0; i < rows; i++) {
          float read = advance(positions()[i], state);
          if (own_keys() == 0 && element < SIZE)
            block.activation(op.out[0], Op::HEADS * SIZE, first + i)[head * SIZE + element] = read;
        }
      }
      UNROLL for (int n = 0; n < EACH; n++)
        if (is_kept(n)) store_four(kept + 32 * n, state[n]);
    });
  }

 private:
  static INLINE Position* positions() { return (Position*)work_area(); }
  static INLINE int own_keys() { return thread() % CREW * 4; }

  // By one warp.
  static INLINE void stage(const Memory& memory, const PlacedOp& op, int row, int head, int first_element, float rate,
                           float bias, Position& to) {
    const float* qkv = memory.activation(op.in[0], (2 * Op::KEY_HEADS + Op::HEADS) * SIZE, row);
    float x[2][EACH];
    UNROLL for (int k = 0; k < 2 * EACH; k++) {
      int i = k % EACH * 32 + lane();
      x[k / EACH][k % EACH] = i < SIZE ? __ldcg(qkv + (k / EACH * Op::KEY_HEADS + head % Op::KEY_HEADS) * SIZE + i) : 0;
    }
    float value = __ldcg(qkv + (2 * Op::KEY_HEADS + head) * SIZE + min(first_element + lane(), SIZE - 1));
    float time = __ldcg(memory.activation(op.in[1], Op::HEADS, row) + head) + bias;
    float strength = __ldcg(memory.activation(op.in[2], Op::HEADS, row) + head);
    UNROLL for (int side = 0; side < 2; side++) {
      float squares = 0;
      UNROLL for (int n = 0; n < EACH; n++) squares = fmaf(x[side][n], x[side][n], squares);
      float scale = rsqrtf((lanes_sum<32>(squares) + L2_EPSILON) * (side ? 1 : SIZE));
      UNROLL for (int n = 0; n < EACH; n++) (side ? to.key : to.query)[32 * n + lane()] = x[side][n] * scale;
    }
    to.values[lane()] = value;
    float decay = expf(rate * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))));
    if (lane() == 0) to.decay = decay, to.strength = opened<SIGMOID>(strength);
  }

  static INLINE float advance(const Position& at, float (&state)[EACH][4]) {
    float keys[EACH][4], queries[4], recalled[4] = {}, read[4] = {};
    UNROLL for (int n = 0; n < EACH; n++) {
      read_four(at.key + 32 * n + own_keys(), keys[n]);
      UNROLL for (int i = 0; i < 4; i++) recalled[i] = fmaf(state[n][i], keys[n][i], recalled[i]);
    }
    float decay = at.decay, change = fmaf(-decay, crew_sum(recalled), at.values[thread() / CREW]) * at.strength;
    UNROLL for (int n = 0; n < EACH; n++) {
      read_four(at.query + 32 * n + own_keys(), queries);
      UNROLL for (int i = 0; i < 4; i++) {
        state[n][i] = fmaf(keys[n][i], change, state[n][i] * decay);
        read[i] = fmaf(state[n][i], queries[i], read[i]);
      }
    }
    return crew_sum(read);
  }

  static INLINE float crew_sum(const float (&x)[4]) { return lanes_sum<CREW>((x[0] + x[1]) + (x[2] + x[3])); }
};

// After DeltaRule: normalises each head of out[0] by norm[0], and gates it by in[3]. A warp takes a head.
template <class Op> struct GateHeads : Stage {
  static constexpr int SIZE = Op::SIZE, EACH = ceil_div(SIZE, 32), WIDTH = Op::HEADS * SIZE;

  static INLINE int tasks(const Block& block, const PlacedOp&) { return ceil_div(block.rows() * Op::HEADS, WARPS); }

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    float weights[EACH];
    UNROLL for (int n = 0; n < EACH; n++) weights[n] = block.vector(op.norm[0])[min(32 * n + lane(), SIZE - 1)];
    block.wait();
    NO_UNROLL for (int i = task * WARPS + thread() / 32; i < block.rows() * Op::HEADS; i += block.blocks * WARPS) {
      int row = block.first_row + i / Op::HEADS, start = i % Op::HEADS * SIZE + lane();
      float *out = block.activation(op.out[0], WIDTH, row) + start, x[EACH], gates[EACH], squares = 0;
      UNROLL for (int n = 0; n < EACH; n++) {
        bool real = 32 * n + lane() < SIZE;
        x[n] = real ? __ldcg(out + 32 * n) : 0;
        gates[n] = real ? __ldcg(block.activation(op.in[3], WIDTH, row) + start + 32 * n) : 0;
      }
      UNROLL for (int n = 0; n < EACH; n++) squares += x[n] * x[n];
      float scale = rsqrtf(lanes_sum<32>(squares) / SIZE + Op::EPSILON);
      UNROLL for (int n = 0; n < EACH; n++)
        if (32 * n + lane() < SIZE) out[32 * n] = x[n] * scale * weights[n] * opened<SILU>(gates[n]);
    }
  }
};

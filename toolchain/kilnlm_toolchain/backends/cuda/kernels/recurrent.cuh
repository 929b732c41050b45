// The ops that carry a state from each position of a sequence to the next. A thread keeps its part of a slot's
// state in registers, and takes it through the rows in order.
//
//     convolution:  float[position, modulo its reach plus REWIND][channel]
//     delta rule:   [head][float[value element][key element] | Log[part]]
//
// Guesses (see `SequenceState`) leave a delta rule's matrix as it was. They are logged, and the next run applies
// those before its own position.
#pragma once
#include "block.cuh"
#include "gates.cuh"

constexpr int LEAST_PIECE = 40;  // rows; more than any convolution's ring

// Rows of one slot that follow each other.
struct Run {
  int first, end, position;  // at position 0, the state holds another sequence's values
  float* state;
  int helper;  // 0 for the share that has the slot, and else which of the others this is

  INLINE int position_of(int row) const { return position + row - first; }

  // Its guesses are its last rows. A whole warp asks.
  INLINE int first_guess(const Memory& memory) const {
    int row = end - 1 - lane();
    return end - __popc(__ballot_sync(ALL_LANES, lane() < REWIND && row >= first && memory.line(MARKS)[row]));
  }
};

// A state is cut into PARTS. If those leave blocks idle, the slots are shared out too.
// With HELPED, every share is given every run.
template <int PARTS, bool HELPED = false> struct Recurrence : Stage {
  static INLINE int shares(const Block& block) { return min(block.rows(), max(1, block.blocks / PARTS)); }
  static INLINE int tasks(const Block& block, const PlacedOp&) { return PARTS * shares(block); }

  // The whole block calls use(part, run). Earlier steps wrote the state, so `use` may load it before it waits.
  template <class Use> static INLINE void for_each_run(Block& block, const PlacedOp& op, int task, Use use) {
    NO_UNROLL for (; task < tasks(block, op); task += block.blocks) {
      NO_UNROLL for (int row = block.first_row, end; row < block.end_row; row = end) {
        int slot = block.slots()[row], position = block.positions()[row] + block.step;
        end = run_end(block, row + 1, slot);
        int helper = (task / PARTS + shares(block) - slot % shares(block)) % shares(block);
        if (helper && (!HELPED || end - row <= LEAST_PIECE)) continue;
        use(task % PARTS, Run{row, end, position, state_of(block, op, slot), helper});
      }
    }
    block.wait();  // a block that had no run may not arrive early
  }

  static INLINE float* state_of(const Block& block, const PlacedOp& op, int slot) {
    u32 page = block.pages(block.pool(), op.cache, slot)[0];
    page = min(max(page, block.pool().pool_start), block.pool().pool_end - op.page_units());
    return (float*)(block.state + (u64)page * UNIT + op.page_offset());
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

// A thread takes a channel, and of a long run each share takes a piece. in[0]: x. norm[0]: the weights. bias[0]: their bias.
template <class Op> struct Convolve : Recurrence<ceil_div(Op::WIDTH, THREADS), (Op::ROWS > FEW_ROWS)> {
  static constexpr int KEPT = Op::TAPS - 1, REACH = KEPT * Op::DILATION, RING = REACH + REWIND, BATCH = least(Op::ROWS, 16);

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    Convolve::for_each_run(block, op, task, [&](int part, const Run& run) {
      bool real = part * THREADS + thread() < Op::WIDTH;
      int channel = min(part * THREADS + thread(), Op::WIDTH - 1);
      auto kept = [&](u32 position) { return run.state + position % RING * Op::WIDTH + channel; };
      float weights[Op::TAPS], earlier[REACH], bias = Op::BIAS ? block.vector(op.bias[0])[channel] : 0;
      UNROLL for (int tap = 0; tap < Op::TAPS; tap++) weights[tap] = block.vector(op.norm[0])[tap * Op::WIDTH + channel];
      UNROLL for (int i = 0, at = run.position - REACH; i < REACH; i++, at++) earlier[i] = at >= 0 ? __ldcg(kept(at)) : 0;
      block.wait();
      auto input = [&](int row) { return __ldcg(block.activation(op.in[0], Op::WIDTH, row) + channel); };
      int start = run.first, end = run.end;
      if (Op::ROWS > FEW_ROWS) {
        int piece = max(ceil_div(end - start, Convolve::shares(block)), LEAST_PIECE);
        start += run.helper * piece, end = min(start + piece, end);
        UNROLL for (int i = 0; i < REACH; i++)
          if (run.helper && start < end) earlier[i] = input(start - REACH + i);
        _Pragma("unroll 4") for (int row = max(run.first, run.end - RING); real && !run.helper && row < run.end; row++)
          __stcg(kept(run.position_of(row)), input(row));
      }
      NO_UNROLL for (int first = start; real && first < end; first += BATCH) {
        float x[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) x[n] = input(min(first + n, end - 1));
        UNROLL for (int n = 0, row = first; n < BATCH; n++, row++) {
          if (row >= end) break;
          float sum = Op::BIAS ? fmaf(x[n], weights[KEPT], bias) : x[n] * weights[KEPT];
          UNROLL for (int tap = 0; tap < KEPT; tap++) sum = fmaf(earlier[tap * Op::DILATION], weights[tap], sum);
          UNROLL for (int i = 0; i < REACH; i++) earlier[i] = i + 1 < REACH ? earlier[i + 1] : x[n];
          block.activation(op.out[0], Op::WIDTH, row)[channel] = opened<Op::GATE>(sum);
          if (Op::ROWS <= FEW_ROWS) __stcg(kept(run.position_of(row)), x[n]);
        }
      }
    });
  }
};

// The delta rule, or with Op::SCANS Mamba-2's. A part is 32 of a head's value elements. A crew of 8 lanes has one of
// them, and a lane every eighth quad of its key elements. So a position takes no barrier, only two sums over a crew.
//
// in[0..2]: qkv, decays and strengths. bias[0..2]: the rates, the decays' biases and the skips.
// out[0]: what the queries read. Work area: Position[BATCH]
template <class Op> struct DeltaRule : Recurrence<Op::HEADS * ceil_div(Op::SIZE, 32)> {
  static constexpr int SIZE = Op::SIZE, KEYS = Op::KEY_SIZE, CREW = 8, PARTS = ceil_div(SIZE, 32), EACH = ceil_div(KEYS, 32);
  static constexpr int BATCH = least(Op::ROWS, EACH > 4 ? 16 : 32);
  static_assert(THREADS == 32 * CREW && KEYS % 4 == 0);

  struct alignas(16) Position { float query[32 * EACH], key[32 * EACH], values[32], decay, strength, overlap; };
  struct alignas(16) Guess { float key[32 * EACH], changes[32], decay; };
  struct Log { alignas(16) int position; Guess guesses[REWIND]; };  // the matrix is that before the position
  static constexpr int WORK_BYTES = BATCH * sizeof(Position);
  static_assert(PARTS * sizeof(Log) == 4 * Op::LOG_FLOATS);

  // The workers take the slots one after another, and would wait for memory each time.
  static INLINE void fetch(Block& block, const PlacedOp& op, int task) {
    if (Op::ROWS != FEW_ROWS) return;
    int part = task % (Op::HEADS * PARTS);
    u64 own = (u64)DeltaRule::state_of(block, op, max(block.slot, 0));
    NO_UNROLL for (int row = 0; row < block.rows(); row++) {
      const float* matrix = (const float*)__shfl_sync(ALL_LANES, own, row) + part / PARTS * (SIZE * KEYS + Op::LOG_FLOATS);
      const float* line = matrix + min(part % PARTS * 32 + lane(), SIZE - 1) * KEYS;
      UNROLL for (int n = 0; n < EACH; n++) prefetch_line(line + 32 * n);
      prefetch_line((const Log*)(matrix + SIZE * KEYS) + part % PARTS);
    }
  }

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    int staged_part = -1, staged = 0;  // the work area has the rows from `staged` on, of any slots
    DeltaRule::for_each_run(block, op, task, [&](int part, const Run& run) {
      int head = part / PARTS, first_element = part % PARTS * 32, element = first_element + thread() / CREW;
      float *matrix = run.state + head * (SIZE * KEYS + Op::LOG_FLOATS), state[EACH][4] = {};
      Log& log = ((Log*)(matrix + SIZE * KEYS))[part % PARTS];
      auto for_each_kept = [&](auto use) {
        UNROLL for (int n = 0; n < EACH; n++)
          if ((SIZE % 32 == 0 || element < SIZE) && (KEYS % 32 == 0 || 32 * n + own_keys() < KEYS))
            use(matrix + element * KEYS + 32 * n + own_keys(), state[n]);
      };
      int logged = 0, guessed = Op::ROWS == 1 ? run.end : run.first_guess(block);
      if (run.position > 0) {
        for_each_kept([](float* from, float (&x)[4]) { load_four(from, x); });
        logged = min((u32)(run.position - __ldcg(&log.position)), REWIND);
      }
      NO_UNROLL for (int i = 0; i < logged; i++) catch_up(log.guesses[i], state);
      float skip = Op::SCANS ? block.vector(op.bias[2])[head] : 0;

      // Guesses that start a run follow those of an earlier turn in the log.
      NO_UNROLL for (int first = run.first, end; first < run.end; first = end) {
        if (Op::ROWS == 1 || part != staged_part || first >= staged + BATCH)
          stage(block, op, staged_part = part, staged = first);
        sync_workers();  // and the log has been read
        end = min(staged + BATCH, run.end);
        float* out = block.activation(op.out[0], Op::HEADS * SIZE, 0) + head * SIZE + element;
        auto take = [&](int row, Guess* guess) {
          float read = advance(positions()[row - staged], state, skip, guess);
          if (own_keys() == 0 && element < SIZE) out[row * round_up(Op::HEADS * SIZE, SPAN)] = read;
        };
        int firm = min(max(guessed, first), end);
        _Pragma("unroll 2") for (int row = first; row < firm; row++) take(row, nullptr);
        if (firm > first && firm == guessed) {
          for_each_kept([](float* to, float (&x)[4]) { store_four(to, x); });
          if (thread() == 0) log.position = run.position_of(guessed);
          logged = 0;
        }
        NO_UNROLL for (int row = firm; Op::ROWS > 1 && row < end; row++) take(row, log.guesses + min(logged++, REWIND - 1));
      }
      if (Op::ROWS > 1) sync_workers();  // a later run may read the log
    });
  }

 private:
  static INLINE Position* positions() { return (Position*)work_area(); }
  static INLINE int own_keys() { return thread() % CREW * 4; }

  // One row's inputs, in a warp's registers.
  struct Loaded {
    float x[2][EACH], value, time, strength;  // the query, and the key

    INLINE void load(const Memory& memory, const PlacedOp& op, int row, int head, int first_element) {
      constexpr int ALL_KEYS = Op::KEY_HEADS * KEYS, VALUES = Op::HEADS * SIZE;
      const float* qkv = memory.activation(op.in[0], 2 * ALL_KEYS + VALUES, row);
      const float* keys = qkv +
          (Op::SCANS ? VALUES + head / (Op::HEADS / Op::KEY_HEADS) * KEYS : ALL_KEYS + head % Op::KEY_HEADS * KEYS);
      UNROLL for (int k = 0; k < 2 * EACH; k++) {
        int i = k % EACH * 32 + lane();
        x[k / EACH][k % EACH] = i < KEYS ? __ldcg(keys + (k / EACH ? 0 : Op::SCANS ? ALL_KEYS : -ALL_KEYS) + i) : 0;
      }
      value = __ldcg(qkv + (Op::SCANS ? 0 : 2 * ALL_KEYS) + head * SIZE + min(first_element + lane(), SIZE - 1));
      time = __ldcg(memory.activation(op.in[1], Op::HEADS, row) + head);
      strength = Op::SCANS ? 0 : __ldcg(memory.activation(op.in[2], Op::HEADS, row) + head);
    }

    INLINE void store(float rate, float bias, Position& to) {
      float products[3] = {};  // each one's square, and theirs
      UNROLL for (int i = 0; i < 3 * EACH; i++)
        products[i % 3] = fmaf(x[i % 3 == 1][i / 3], x[i % 3 > 0][i / 3], products[i % 3]);
      lanes_sums<32>(products);
      float scales[2];
      UNROLL for (int side = 0; side < 2; side++) {
        scales[side] = Op::SCANS ? 1 : rsqrtf((products[side] + L2_EPSILON) * (side ? 1 : KEYS));
        UNROLL for (int n = 0; n < EACH; n++) (side ? to.key : to.query)[32 * n + lane()] = x[side][n] * scales[side];
      }
      to.values[lane()] = value;
      float step = fmaxf(time + bias, 0) + log1pf(expf(-fabsf(time + bias))), decay = expf(rate * step);
      if (lane() > 0) return;
      to.decay = decay, to.strength = Op::SCANS ? step : opened<SIGMOID>(strength);
      to.overlap = products[2] * scales[0] * scales[1];
    }
  };

  static INLINE void stage(Block& block, const PlacedOp& op, int part, int first_row) {
    constexpr int OWN = ceil_div(BATCH, WARPS);
    int head = part / PARTS, rows = min(BATCH, block.end_row - first_row);
    float rate = block.vector(op.bias[0])[head], bias = block.vector(op.bias[1])[head];
    block.wait();
    if (warp() >= rows) return;
    Loaded own[OWN];
    UNROLL for (int n = 0; n < OWN; n++)
      own[n].load(block, op, first_row + min(warp() + n * WARPS, rows - 1), head, part % PARTS * 32);
    UNROLL for (int n = 0; n < OWN; n++) own[n].store(rate, bias, positions()[warp() + n * WARPS]);
  }

  // The query reads the state as it was, and then the change. So both sums go round the crew together.
  static INLINE float advance(const Position& at, float (&state)[EACH][4], float skip, Guess* guess) {
    float keys[EACH][4], queries[4], recalled[4] = {}, read[4] = {};
    UNROLL for (int n = 0; n < EACH; n++) {
      read_four(at.key + 32 * n + own_keys(), keys[n]), read_four(at.query + 32 * n + own_keys(), queries);
      UNROLL for (int i = 0; i < 4; i++)
        recalled[i] = fmaf(state[n][i], keys[n][i], recalled[i]), read[i] = fmaf(state[n][i], queries[i], read[i]);
    }
    float sums[2] = {(read[0] + read[1]) + (read[2] + read[3]), (recalled[0] + recalled[1]) + (recalled[2] + recalled[3])};
    float decay = at.decay, value = at.values[thread() / CREW];
    if (Op::SCANS) sums[0] = lanes_sum<CREW>(sums[0]);
    else lanes_sums<CREW>(sums);
    float change = (Op::SCANS ? value : fmaf(-decay, sums[1], value)) * at.strength;
    UNROLL for (int i = 0; i < 4 * EACH; i++)
      state[i / 4][i % 4] = fmaf(keys[i / 4][i % 4], change, state[i / 4][i % 4] * decay);
    float result = fmaf(change, at.overlap, decay * sums[0]);
    if (guess) {
      if (thread() < 32 * EACH) guess->key[thread()] = at.key[thread()];
      if (own_keys() == 0) guess->changes[thread() / CREW] = change;
      if (thread() == 0) guess->decay = decay;
    }
    return Op::SCANS ? fmaf(skip, value, result) : result;
  }

  // What `advance` did to the state, to the bit.
  static INLINE void catch_up(const Guess& guess, float (&state)[EACH][4]) {
    float keys[EACH][4], change = __ldcg(guess.changes + thread() / CREW), decay = __ldcg(&guess.decay);
    UNROLL for (int n = 0; n < EACH; n++) load_four(guess.key + 32 * n + own_keys(), keys[n]);
    UNROLL for (int i = 0; i < 4 * EACH; i++)
      state[i / 4][i % 4] = fmaf(keys[i / 4][i % 4], change, state[i / 4][i % 4] * decay);
  }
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
        if (32 * n + lane() < SIZE) out[32 * n] = x[n] * scale * weights[n] * opened<Op::GATE>(gates[n]);
    }
  }
};

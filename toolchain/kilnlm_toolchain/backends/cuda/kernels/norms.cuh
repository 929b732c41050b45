// The ops that add up a run of a row's elements: norms, and what Qwen4's streams need.
//
// A team takes a run, and holds it in registers. That is the whole block, or for many rows as few warps as can.
#pragma once
#include "block.cuh"
#include "gates.cuh"

template <class Op> struct Runs : Stage {
  static constexpr int RUN = Op::RUN, RUNS = Op::WIDTH / RUN, TEAM = Op::TEAM, TEAMS = THREADS / TEAM;
  static constexpr int EACH = ceil_div(RUN, TEAM), WORK_BYTES = WARPS * sizeof(float);
  using Values = float[EACH];

  static INLINE int tasks(const Block& block, const PlacedOp&) { return ceil_div(block.rows() * RUNS, TEAMS); }

  // Calls use(row, run). The whole block must wait in `use` if it is one team, and has waited otherwise.
  template <class Use> static INLINE void for_each_run(Block& block, int task, Use use) {
    if (TEAMS > 1) block.wait();
    NO_UNROLL for (int i = task * TEAMS + thread() / TEAM; i < block.rows() * RUNS; i += block.blocks * TEAMS)
      use(block.first_row + i / RUNS, i % RUNS);
  }

  static INLINE int element(int n) { return n * TEAM + thread() % TEAM; }
  static INLINE bool is_real(int n) { return RUN % TEAM == 0 || element(n) < RUN; }

  static INLINE float sum(float x) {
    x = lanes_sum<32>(x);
    if (TEAM == 32) return x;
    float* room = (float*)work_area() + thread() / TEAM * (TEAM / 32);
    sync_threads(2 + thread() / TEAM, TEAM);
    if (lane() == 0) room[thread() % TEAM / 32] = x;
    sync_threads(2 + thread() / TEAM, TEAM);
    x = room[0];
    UNROLL for (int w = 1; w < TEAM / 32; w++) x += room[w];
    return x;
  }

  static INLINE void load(const float* from, Values& x) {
    UNROLL for (int n = 0; n < EACH; n++) x[n] = is_real(n) ? __ldcg(from + element(n)) : 0;
  }

  static INLINE float inverse_rms(const Values& x) {
    float squares = 0;
    UNROLL for (int n = 0; n < EACH; n++) squares += x[n] * x[n];
    return rsqrtf(sum(squares) / RUN + Op::EPSILON);
  }

  // A block fetches its weights while it waits for its inputs. A smaller team has no registers to spare for that.
  struct Weights {
    const float* from;
    float early[TEAMS > 1 ? 1 : EACH];

    INLINE Weights(Block& block, const float* from, bool needed = true) : from(from) {
      UNROLL for (int n = 0; TEAMS == 1 && n < EACH; n++) early[n] = needed ? from[min(element(n), RUN - 1)] : 0;
      if (TEAMS == 1) block.wait();
    }

    INLINE float operator[](int n) const { return TEAMS > 1 ? __ldg(from + element(n)) : early[n]; }
  };
};

// out[0] gets norm(in[0]), or adds it, and is then scaled by bias[0]. With bias[1], the norm is a LayerNorm.
template <class Op> struct AddNorm : Runs<Op> {
  using R = Runs<Op>;

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    float factor = Op::SCALED ? *block.vector(op.bias[0]) : 1;
    R::for_each_run(block, task, [&](int row, int run) {
      typename R::Weights weights(block, block.vector(op.norm[0]));
      typename R::Values x, before = {};
      float* out = block.activation(op.out[0], Op::WIDTH, row) + run * R::RUN;
      R::load(block.activation(op.in[0], Op::WIDTH, row) + run * R::RUN, x);
      if (Op::RESIDUAL) R::load(out, before);
      if (Op::CENTRED) centre(x);
      float scale = R::inverse_rms(x);
      UNROLL for (int n = 0; n < R::EACH; n++) {
        if (!R::is_real(n)) continue;
        float added = Op::CENTRED ? __ldg(block.vector(op.bias[1]) + R::element(n)) : before[n];
        out[R::element(n)] = (added + x[n] * weights[n] * scale) * factor;
      }
    });
  }

 private:
  static INLINE void centre(typename R::Values& x) {
    float total = 0;
    UNROLL for (int n = 0; n < R::EACH; n++) total += x[n];
    float mean = R::sum(total) / R::RUN;
    UNROLL for (int n = 0; n < R::EACH; n++) x[n] = R::is_real(n) ? x[n] - mean : 0;
  }
};

// A run is a stream. in[0]: x. in[1]: each stream's share of it. out[0]: the streams. out[1]: their norms.
template <class Op> struct Inject : Runs<Op> {
  using R = Runs<Op>;

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    R::for_each_run(block, task, [&](int row, int run) {
      int start = run * R::RUN;
      typename R::Weights weights(block, block.vector(op.norm[0]) + start, Op::NORM);
      typename R::Values x, stream = {};
      float* out = block.activation(op.out[0], Op::WIDTH, row) + start;
      float by = Op::WEIGHED ? __ldcg(block.activation(op.in[1], R::RUNS, row) + run) : 0;
      R::load(block.activation(op.in[0], Op::X_WIDTH, row) + start % Op::X_WIDTH, x);
      if (Op::RESIDUAL) R::load(out, stream);
      float share = Op::WEIGHED ? Op::SCALE * opened<SIGMOID>(by) : 1;
      UNROLL for (int n = 0; n < R::EACH; n++)
        if (R::is_real(n)) out[R::element(n)] = stream[n] = fmaf(x[n], share, stream[n]);
      if (!Op::NORM) return;
      float scale = R::inverse_rms(stream), *normed = block.activation(op.out[1], Op::WIDTH, row) + start;
      UNROLL for (int n = 0; n < R::EACH; n++)
        if (R::is_real(n)) normed[R::element(n)] = stream[n] * weights[n] * scale;
    });
  }
};

// in[0] and in[1]: the streams. out[0]: a number for each.
template <class Op> struct Match : Runs<Op> {
  using R = Runs<Op>;

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    R::for_each_run(block, task, [&](int row, int run) {
      if (R::TEAMS == 1) block.wait();
      typename R::Values x[2];
      UNROLL for (int i = 0; i < 2; i++) R::load(block.activation(op.in[i], Op::WIDTH, row) + run * R::RUN, x[i]);
      float dot = 0;
      UNROLL for (int n = 0; n < R::EACH; n++) dot = fmaf(x[0][n], x[1][n], dot);
      dot = R::sum(dot) * rsqrtf(R::RUN);
      float root = fabsf(dot) < MATCH_FLOOR ? (dot ? sqrtf(MATCH_FLOOR) : 0) : sqrtf(fabsf(dot));
      if (R::element(0) == 0) block.activation(op.out[0], R::RUNS, row)[run] = copysignf(root, dot);
    });
  }
};

// After Mamba-2's scan: gates out[0] by in[3], and normalises the heads of each key head by norm[0].
template <class Op> struct GateGroups : Runs<Op> {
  using R = Runs<Op>;

  static INLINE void run(Block& block, const PlacedOp& op, int task) {
    R::for_each_run(block, task, [&](int row, int run) {
      typename R::Weights weights(block, block.vector(op.norm[0]) + run * R::RUN);
      typename R::Values x, gates;
      float* out = block.activation(op.out[0], Op::WIDTH, row) + run * R::RUN;
      R::load(out, x), R::load(block.activation(op.in[3], Op::WIDTH, row) + run * R::RUN, gates);
      UNROLL for (int n = 0; n < R::EACH; n++) x[n] *= opened<SILU>(gates[n]);
      float scale = R::inverse_rms(x);
      UNROLL for (int n = 0; n < R::EACH; n++)
        if (R::is_real(n)) out[R::element(n)] = x[n] * weights[n] * scale;
    });
  }
};

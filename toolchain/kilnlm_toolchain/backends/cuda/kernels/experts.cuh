// One half of a mixture of experts, for up to 8 rows. A row has a copy for each of its choices, and the first copy that
// chose an expert leads: the weights are fetched for it alone, and serve all that chose the same. Each product is
// that of one row by itself, so it has the same bits beside any others.
//
// An opening task is one tile for one copy. A closing task is one tile for all copies, of which a team takes one at a time.
// A piece in the ring has a run of spans for each team, cut into strips for its warps. A copy that does not lead leaves
// its run empty, so the pieces are the same for any routes, and no warp can wait for one that never comes.
//
// The fetching warp must wait for the routes. From then on it runs ahead again, into the closing half.
//
// Work area: the panel | squares[ROWS][WARPS] | partial sums [2 turns][INPUTS][SIDES][TEAM][TILE]
#pragma once
#include "code_product.cuh"
#include "gemm.cuh"
#include "panels.cuh"
#include "routing.cuh"
#include "sgemm.cuh"

// For many rows, the halves are GEMMs.
template <class Op> using GroupedGemm = OverGroups<TensorGemm<Op, Op::GROUP_ROWS, 2>>;
template <class Op> using GroupedFloatGemm = OverGroups<FloatGemm<Op>>;

// The choices of up to Op::COPIES copies, from the block's `first` on. A whole warp asks.
template <class Op> struct Choices {
  static constexpr int EACH = ceil_div(Op::COPIES, 32);
  int first, count, experts[EACH];  // a lane has every 32nd copy's; -1 past the last
  float shares[EACH];

  INLINE Choices(const Block& block, const PlacedOp& op, int first)
      : first(first), count(min(Op::COPIES, block.rows() * Op::USED - first)) {
    UNROLL for (int n = 0, own = lane(); n < EACH; n++, own += 32) {
      int copy = first + min(own, count - 1), row = block.first_row + copy / Op::USED;
      int expert = chosen_expert<Op>(block, op, row, copy % Op::USED);
      experts[n] = own < count ? expert : -1, shares[n] = chosen_share<Op>(block, op, row, copy % Op::USED);
    }
  }

  INLINE int expert(int copy) const { return of(experts, copy); }
  INLINE float share(int copy) const { return of(shares, copy); }

  // A bit for each copy that this one leads.
  INLINE u64 led_by(int copy) const {
    if (Op::COPIES <= Op::USED) return copy < count ? 1u << copy : 0;
    int chosen = expert(copy);
    u64 alike = 0;
    UNROLL for (int n = 0; n < EACH; n++) alike |= (u64)__ballot_sync(ALL_LANES, experts[n] == chosen) << 32 * n;
    return copy < count && __ffsll(alike) == copy + 1 ? alike : 0;
  }

 private:
  template <class T> static INLINE T of(const T (&values)[EACH], int copy) {
    T low = __shfl_sync(ALL_LANES, values[0], copy), high = EACH > 1 ? __shfl_sync(ALL_LANES, values[EACH - 1], copy) : low;
    return copy < 32 ? low : high;
  }
};

template <class Op> struct RowExperts : Stage {
  using P = Projection<Op>;
  static constexpr bool CLOSES = Op::ROUTING == CLOSING, OVERLAPS = Op::OVERLAPS;
  static constexpr int SIDES = P::SIDES, SPANS = P::SPANS, TILES = P::tiles(0), USED = Op::USED;
  // The panel holds the inputs of Op::COPIES copies: those of whole rows, or of just one if a row's would not fit.
  static constexpr int ROWS = ceil_div(Op::COPIES, USED), ROW_INPUTS = CLOSES ? least(Op::COPIES, USED) : 1;
  static constexpr int TEAM = most(1, WARPS / power_of_two_above(ROW_INPUTS)), TEAMS = WARPS / TEAM;
  static constexpr int INPUTS = ROWS * ROW_INPUTS, PARTIALS = INPUTS * SIDES * TEAM * TILE;
  using Inputs = Panel<typename Op::Pair, 1, INPUTS * SPANS>;

  template <class Format> static constexpr int STRIP = least(4, power_of_two_below(Op::WARP_PIECE_BYTES / Format::BYTES));
  template <class Format> static constexpr int PIECE = TEAMS * least(TEAM * STRIP<Format>, SPANS) * Format::BYTES;
  static constexpr int PIECE_BYTES = most(PIECE<typename Op::Format0>, PIECE<typename Op::Format1>);
  static constexpr int WORK_BYTES = Inputs::BYTES + (ROWS * WARPS + 2 * PARTIALS) * 4;

  // Every block takes a share, so that each fetching warp has seen the routes before the closing half.
  static INLINE int tasks(const Block& block, const PlacedOp&) { return block.blocks; }

  static INLINE void fetch(Block& block, const PlacedOp& op, int share) {
    P::prefetch_norm(block, op);
    if (!CLOSES && lane() == 0) block.poll();
    __syncwarp();
    for_each_batch(block, share, [&](int first) {
      Choices<Op> choices(block, op, first);
      for_each_task(block, share, choices, [&](int tile, int from, int to) {
        for_each_piece(from, to, [&](auto format, int side, int copy, int span, int spans) {
          using Format = decltype(format);
          int expert = choices.expert(copy + lane() % TEAMS);
          u32 leaders = 0;
          UNROLL for (int team = 0; team < TEAMS; team++) leaders |= (choices.led_by(copy + team) != 0) << team;
          block.ring.gather<TEAMS>(P::template tile_at<Format>(block, op, side, tile) + span * Format::BYTES,
                                   (u64)TILES * SPANS * Format::BYTES, spans * Format::BYTES, {leaders, expert});
        });
      });
    });
  }

  static INLINE void run(Block& block, const PlacedOp& op, int share) {
    int turn = 0;
    if (!has_tasks(share)) block.wait();  // it may not arrive early
    for_each_batch(block, share, [&](int first) {
      block.wait();
      Choices<Op> choices(block, op, first);
      stage(block, op, choices);
      for_each_task(block, share, choices, [&](int tile, int from, int to) {
        float* partial = warp_squares() + ROWS * WARPS + (turn ^= 1) * PARTIALS;
        for_each_piece(from, to, [&](auto format, int side, int copy, int span, int spans) {
          using Format = decltype(format);
          int team = TEAMS > 1 ? warp() / TEAM : 0, seat = (warp() + side * TEAM / 2) % TEAM;  // for narrow inputs
          const u8* run;
          if constexpr (HAS_RING) run = block.ring.take(TEAMS * spans * Format::BYTES) + team * spans * Format::BYTES;
          else run = P::template tile_at<Format>(block, op, side, tile, choices.expert(copy + team)) + span * Format::BYTES;
          NO_UNROLL for (u64 led = choices.led_by(copy + team); led; led = ROWS > 1 ? led & led - 1 : 0) {
            int input = (ROWS > 1 ? __ffsll(led) - 1 : copy + team) / (CLOSES ? 1 : USED);
            auto sums = multiply<Format>(run, input * SPANS + span, spans, seat);
            Inputs::spill(sums, partial + ((input * SIDES + side) * TEAM + seat) * TILE, span > 0);
          }
          if constexpr (HAS_RING) block.ring.give_back();
        });
        sync_workers();
        if constexpr (CLOSES) close(block, op, choices, tile, partial);
        else open(block, op, choices, tile, from, partial);
      });
    });
  }

 private:
  static INLINE float* warp_squares() { return (float*)(work_area() + Inputs::BYTES); }

  // ---- The order of the work, which the fetching warp and the workers must agree on

  static INLINE bool has_tasks(int share) { return share < (CLOSES ? 1 : Op::COPIES) * TILES; }

  template <class Use> static INLINE void for_each_batch(const Block& block, int share, Use use) {
    NO_UNROLL for (int first = 0; has_tasks(share) && first < block.rows() * USED; first += Op::COPIES) use(first);
  }

  // Calls use(tile, first copy, end). A block meets many experts, as those differ in how many copies they serve.
  template <class Use> static INLINE void for_each_task(const Block& block, int task, const Choices<Op>& choices, Use use) {
    NO_UNROLL for (; task < (CLOSES ? 1 : choices.count) * TILES; task += block.blocks)
      use(task % TILES, CLOSES ? 0 : task / TILES, CLOSES ? choices.count : task / TILES + 1);
  }

  // Calls use(format, side, the first team's copy, first span, spans).
  template <class Use> static INLINE void for_each_piece(int copy, int end, Use use) {
    NO_UNROLL do {
      UNROLL for (int side = 0; side < SIDES; side++) {
        P::with_format(side, [&](auto format) {
          constexpr int FULL = TEAM * STRIP<decltype(format)>;
          NO_UNROLL for (int span = 0; span < SPANS; span += FULL)
            use(format, side, copy, span, SPANS % FULL ? min(FULL, SPANS - span) : FULL);
        });
      }
    } while (CLOSES && (copy += TEAMS) < end);
  }

  // ---- The stages of a task

  static INLINE void stage(const Block& block, const PlacedOp& op, const Choices<Op>& choices) {
    constexpr int ALL = ROW_INPUTS * SPANS * QUADS, LOADS = ceil_div(ALL, THREADS);  // of a row
    constexpr int BATCH = least(8, LOADS), TOGETHER = least(ROWS, most(1, 16 / LOADS));
    const float* inputs = P::input(block, op, CLOSES ? choices.first : block.first_row + choices.first / USED);
    int rows = ROWS == 1 ? 1 : choices.count / USED;
    NO_UNROLL for (int first = 0; first < rows; first += TOGETHER) {
      float squares[TOGETHER] = {};
      NO_UNROLL for (int done = 0; done < ALL; done += BATCH * THREADS) {
        float x[TOGETHER][BATCH][4], weights[BATCH][4] = {};
        UNROLL for (int n = 0, i = done + thread(); n < BATCH; n++, i += THREADS) {
          if (Op::NORM) load_four_weights(block.vector(op.norm[0]) + min(i, ALL - 1) * 4, weights[n]);
          UNROLL for (int r = 0; r < TOGETHER; r++)
            load_four(inputs + (min(first + r, rows - 1) * ALL + min(i, ALL - 1)) * 4, x[r][n]);
        }
        UNROLL for (int r = 0; r < TOGETHER; r++) {
          if (first + r >= rows) break;
          UNROLL for (int n = 0, i = done + thread(); n < BATCH; n++, i += THREADS) {
            UNROLL for (int e = 0; e < 4; e++) x[r][n][e] = i < ALL ? x[r][n][e] : 0;
            P::weigh(x[r][n], weights[n], min(i, ALL - 1) % (SPANS * QUADS) * 4, squares[r]);
            Inputs::store(work_area(), 0, (first + r) * ALL + i, x[r][n], i < ALL);
          }
        }
      }
      UNROLL for (int r = 0; Op::NORM && r < TOGETHER; r++)
        if (float sum = lanes_sum<32>(squares[r]); lane() == 0 && first + r < rows)
          warp_squares()[(first + r) * WARPS + warp()] = sum;
    }
    sync_workers();
  }

  template <class Format> static INLINE typename Inputs::Sums multiply(const u8* run, int first_span, int spans, int seat) {
    typename Inputs::Sums sums;
    int own = seat * STRIP<Format>;
    if (own + STRIP<Format> <= spans) {
      multiply_spans<Format, Inputs, STRIP<Format>, 1>(run + own * Format::BYTES, first_span + own, sums);
    } else if (SPANS % STRIP<Format>) {
      NO_UNROLL for (; own < spans; own++) multiply_span<Format, Inputs>(run + own * Format::BYTES, first_span + own, sums);
    }
    return sums;
  }

  static INLINE float total(const float* partial, int input, int side) {
    float sum = 0;
    UNROLL for (int seat = 0; seat < TEAM; seat++)
      sum += partial[((input * SIDES + side) * TEAM + seat) * TILE + lane() % TILE];
    return sum;
  }

  // A warp takes a row, if that has a copy which `leader` leads.
  static INLINE void open(const Block& block, const PlacedOp& op, const Choices<Op>& choices, int tile, int leader,
                          const float* partial) {
    int row = warp(), n = tile * TILE + lane() % TILE;
    if (row >= ROWS) return;
    u32 own = choices.led_by(leader) >> row * USED & (1ull << USED) - 1;
    if (!own) return;
    float squares = 0, sums[SIDES];
    UNROLL for (int w = 0; Op::NORM && w < WARPS; w++) squares += warp_squares()[row * WARPS + w];
    UNROLL for (int side = 0; side < SIDES; side++) sums[side] = total(partial, row, side) * P::norm_scale(squares);
    float value = P::value(block, op, 0, min(n, Op::N0 - 1), sums, choices.expert(leader));
    if (lane() < TILE && n < Op::N0) P::output(block, op, 0, choices.first + row * USED + __ffs(own) - 1)[n] = value;
  }

  // Half a warp takes a row, and adds its copies in the order of its choices.
  static INLINE void close(const Block& block, const PlacedOp& op, const Choices<Op>& choices, int tile,
      const float* partial) {
    int rows = ROWS == 1 ? 1 : choices.count / USED, row = min(thread() / TILE, rows - 1), n = tile * TILE + lane() % TILE;
    if (2 * warp() >= rows) return;
    float sum = 0;
    UNROLL for (int choice = 0, copy = row * ROW_INPUTS; choice < ROW_INPUTS; choice++, copy++) {
      float bias = Op::BIAS ? P::bias(block, op, 0, min(n, Op::N0 - 1), choices.expert(copy)) : 0;
      sum = fmaf(total(partial, copy, 0) + bias, choices.share(copy), sum);
    }
    float* out = block.activation(op.out[0], Op::N0, block.first_row + choices.first / USED + row) + n;
    if (thread() >= rows * TILE || n >= Op::N0) return;
    if (Op::ADDS || choices.first % USED) atomicAdd(out, sum);
    else *out = sum;
  }
};

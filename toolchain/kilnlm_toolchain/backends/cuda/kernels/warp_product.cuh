// The sums of a GEMM's task without wgmma. It needs no ring, so it also serves sm_75.
//
// A warp's weights are its own, and go from L2 straight to its registers. The workers copy the inputs together,
// one run of spans ahead.
//
// Work area: [2 turns][RUN spans][ROWS rows as prepare.cuh lays them out, and 32 bytes that avoid bank conflicts]
#pragma once
#include "strips.cuh"

template <class Pair, int ROWS, int SPANS> struct WarpProduct {
  static constexpr int RUN = same<Pair, Byte4> ? 4 : 2;
  static constexpr int EIGHT_BYTES = 8 * INPUT_ROW_BYTES<Pair>, SPAN_BYTES = ROWS / 8 * EIGHT_BYTES;
  static constexpr int STRIDE = SPAN_BYTES + 32, WORK_BYTES = 2 * RUN * STRIDE;

  // The spans from `first`, a multiple of 4, to `end`. Those of `inputs` are `stride` apart.
  template <class First, class Last, int STRIPS>
  static INLINE void add(const u8* first_tile, const u8* last_tile, const u8* inputs, u32 stride, int first, int end,
                         float (&sums)[STRIPS][ROWS / 8][4]) {
    Strip<First, Pair, SPANS> one{first_tile};
    Strip<Last, Pair, SPANS> two{last_tile};
    auto for_each_strip = [&](auto use) {
      use(one, sums[0], First{});
      if (STRIPS == 2) use(two, sums[STRIPS - 1], Last{});
    };
    auto prefetch = [&](int span) {
      for_each_strip([&](auto& strip, auto&, auto format) {
        constexpr int BYTES = decltype(format)::BYTES;
        if (span % 4 == 0) prefetch_lines(strip.tile + span * BYTES, min(end - span, 4) * BYTES);
      });
    };
    Copy copy{inputs, stride, end};
    prefetch(first);
    sync_workers();
    copy.start(first / RUN);
    for_each_strip([&](auto& strip, auto&, auto) { strip.load(first & ~3, 0); });
    copy.finish(first / RUN);
    NO_UNROLL for (u32 run = first / RUN; (int)run * RUN < end; run++) {
      int span = run * RUN, spans = SPANS % RUN ? min(RUN, end - span) : RUN;
      prefetch(span + 4);
      await_copy_groups<0>();
      sync_workers();
      copy.start(run + 1);
      UNROLL for (int n = 0; n < RUN; n++) {
        if (n == spans) break;
        for_each_strip([&](auto& strip, auto&, auto) {
          strip.advance(n);
          if (n + 1 < RUN) strip.load(span, n + 1 < spans ? n + 1 : n);
          else strip.load(min(run + 1, (SPANS - 1u) / RUN) * RUN, 0);
        });
        UNROLL for (int i = 0; i < ROWS / 8; i++) {
          EightRows<Pair> rows(staged(run, n) + i * EIGHT_BYTES);
          for_each_strip([&](auto& strip, auto& own, auto) { strip.add(rows, own[i]); });
        }
      }
      UNROLL for (int i = 0; i < ROWS / 8; i++)
        for_each_strip([&](auto& strip, auto& own, auto) {
          strip.add_offsets(staged(run, lane_quarter()) + i * EIGHT_BYTES, lane_quarter() < spans, own[i]);
        });
      copy.finish(run + 1);
    }
  }

 private:
  static INLINE u8* staged(u32 run, int n) { return work_area() + (run % 2 * RUN + n) * STRIDE; }

  // A crew of threads for each span of a run. Before sm_80 the bytes wait in registers until `finish`.
  struct Copy {
    static constexpr int CREW = THREADS / RUN, EACH = ceil_div(SPAN_BYTES, 16 * CREW);
    const u8* inputs;
    u32 stride;
    int end;
    uint4 held[EACH] = {};

    template <class Use> INLINE void for_each_chunk(u32 run, Use use) {
      int n = threadIdx.x / CREW, span = run * RUN + n, own = threadIdx.x % CREW * 16;
      UNROLL for (int i = 0, at = own; i < EACH; i++, at += 16 * CREW)
        use(span < end && (SPAN_BYTES % (16 * CREW) == 0 || at < SPAN_BYTES), staged(run, n) + at,
            inputs + (u64)span * stride + at, held[i]);
    }

    INLINE void start(u32 run) {
      for_each_chunk(run, [](bool wanted, u8* to, const u8* from, uint4& bytes) {
        if (ASYNC_COPIES) start_copy_if(wanted, to, from);
        else if (wanted) bytes = __ldcg((const uint4*)from);
      });
      close_copy_group();
    }

    INLINE void finish(u32 run) {
      for_each_chunk(run, [](bool wanted, u8* to, const u8*, uint4& bytes) {
        if (!ASYNC_COPIES && wanted) *(uint4*)to = bytes;
      });
    }
  };
};

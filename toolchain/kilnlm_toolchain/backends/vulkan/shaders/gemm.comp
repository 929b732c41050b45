// A projection of ROWS rows by 128 of the matrix's, on cooperative matrices of SIZE by SIZE halves.
// Each turn takes one block. Its four neighbouring columns come in the order 0, 2, 1, 3, on both sides.
#include "projection.glsl"

const uint WIDTH = 128, STRIDE = 5;  // a block is 4 items of 16 bytes, and one more keeps banks apart
const uint SUBGROUPS = THREADS / SUBGROUP, DOWN = SUBGROUPS > 8 ? 4 : 2, ACROSS = SUBGROUPS / DOWN;
const uint HIGH = ROWS / DOWN / SIZE, WIDE = WIDTH / ACROSS / SIZE;  // the matrices of one subgroup
const uint PASS_ROWS = 32, PASS_STRIDE = WIDTH / 4 + 1, EACH = CEIL_DIV(4 * ROWS, THREADS);

// A second buffer saves a barrier, but leaves no room for a grid.
const uint BUFFER = (WIDTH + ROWS) * STRIDE, BUFFERS = ROWS <= 64 && LEVEL_WORDS <= 32 ? 2 : 1;
shared uvec4 tiles[max(BUFFERS * BUFFER, PASS_ROWS * PASS_STRIDE)];

void keep_rounded(uint row, uint block, uint part, uvec4 words) {}

// Bytes become halves in the last bits of 1024.
void to_halves(const Format f, Raw raw, out uvec4 halves[4]) {
  uvec2 pairs[8];
  if (is_float(f)) {
    UNROLL for (uint j = 0; j < 8; j++) {
      vec4 w = float_weights(f, raw, j);
      pairs[j] = uvec2(packHalf2x16(w.xz), packHalf2x16(w.yw));
    }
  } else {
    Block block = decode(f, raw, thread % TILE);
    bool is_signed = f.low == 8 || f.table >= 0;
    f16vec2 zero = f16vec2(1024 + (is_signed ? 128 : f.zero));
    UNROLL for (uint j = 0; j < 8; j++) {
      uint codes = block.codes[j] ^ (is_signed ? 0x80808080u : 0u);
      f16vec2 scale = f16vec2(block.scale[j / 4]), offset = f16vec2(f.scale_bits == 32 ? block.offset[j / 4] : 0);
      UNROLL for (uint i = 0; i < 2; i++) {
        precise f16vec2 level = unpackFloat2x16(codes >> 8 * i & 0x00FF00FFu | 0x64006400u) - zero;
        pairs[j][i] = packFloat2x16(fma(level, scale, offset));
      }
    }
  }
  UNROLL for (uint j = 0; j < 4; j++) halves[j] = uvec4(pairs[2 * j], pairs[2 * j + 1]);
}

#ifdef HAS_ROUTES
uvec4 task = FourWords(line(tasks, 0)).at[group.x];  // see group.comp
uint expert = task.x, live = row_count() > 0 ? task.z : 0;
uint line_of(uint i) { return Words(line(order, 0)).at[task.y + i]; }
#else
uint expert = 0, first_row = push.first + group.x * ROWS, live = uint(clamp(int(row_count() - first_row), 0, ROWS));
uint line_of(uint i) { return first_row + i; }
#endif
#ifdef OPENING
uint source_of(uint line) { return line / USED; }
#else
uint source_of(uint line) { return line; }
#endif

void main() {
  if (live == 0) return;
  find_task(group.y);
  load_levels();
  // A pair's first matrix takes the first half of the width.
  bool second = PAIRED != 0 && thread >= WIDTH / 2, differs = second && FORMAT != SECOND_FORMAT;
  uint tile_number = thread / TILE % TASK_TILES;
  uint64_t tile = differs ? tile_at(SECOND_FORMAT, true, tile_number, expert) : tile_at(FORMAT, second, tile_number, expert);
#define LOAD(block) if (differs) raw = load_block(SECOND_FORMAT, tile, BLOCKS, block, thread % TILE); \
                    else raw = load_block(FORMAT, tile, BLOCKS, block, thread % TILE)
#define DECODE() if (differs) to_halves(SECOND_FORMAT, raw, weights); else to_halves(FORMAT, raw, weights)
  Raw raw;
  uvec4 weights[4], inputs[EACH];
  FourWords sources[EACH];
  uint reversed = THREADS - 1 - thread;  // the first threads have the weights to do
  UNROLL for (uint i = 0; i < EACH; i++) {
    uint source = source_of(line_of(min((i * THREADS + reversed) / 4, live - 1)));
    sources[i] = FourWords(line(prepared, source) + thread % 4 * 16);
    inputs[i] = sources[i].at[0];
  }
  if (thread < WIDTH) {
    LOAD(0);
    DECODE();
    LOAD(min(1, BLOCKS - 1));
  }

  uint top = gl_SubgroupID / ACROSS * HIGH * SIZE, left = gl_SubgroupID % ACROSS * WIDE * SIZE;
  coopmat<float, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseAccumulator> sums[HIGH][WIDE];
  UNROLL for (uint i = 0; i < HIGH * WIDE; i++)
    sums[i / WIDE][i % WIDE] = coopmat<float, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseAccumulator>(0.0);
  for (uint block = 0; block < BLOCKS; block++) {
    uint base = block % BUFFERS * BUFFER;
    UNROLL for (uint i = 0; i < EACH; i++) {
      uint row = (i * THREADS + reversed) / 4;
      if (4 * ROWS < THREADS && row >= ROWS) continue;
      tiles[base + (WIDTH + row) * STRIDE + thread % 4] = inputs[i];
      inputs[i] = sources[i].at[4 * min(block + 1, BLOCKS - 1)];
    }
    if (thread < WIDTH) {
      UNROLL for (uint j = 0; j < 4; j++) tiles[base + thread * STRIDE + j] = weights[j];
    }
    barrier();
    UNROLL for (uint k = 0; k < 4; k += SIZE / 8) {
      coopmat<float16_t, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseB> b[WIDE];
      UNROLL for (uint j = 0; j < WIDE; j++)
        coopMatLoad(b[j], tiles, base + (left + j * SIZE) * STRIDE + k, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
      UNROLL for (uint i = 0; i < HIGH; i++) {
        coopmat<float16_t, gl_ScopeSubgroup, SIZE, SIZE, gl_MatrixUseA> a;
        coopMatLoad(a, tiles, base + (WIDTH + top + i * SIZE) * STRIDE + k, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
        UNROLL for (uint j = 0; j < WIDE; j++) sums[i][j] = coopMatMulAdd(a, b[j], sums[i][j]);
      }
    }
    if (thread < WIDTH) {
      DECODE();
      LOAD(min(block + 2, BLOCKS - 1));
    }
    if (BUFFERS == 1) barrier();
  }
  barrier();

  const uint QUADS = TASK_TILES * TILE / 4, ITEMS = PASS_ROWS * QUADS / THREADS;
  for (uint pass = 0; pass < live; pass += PASS_ROWS) {
    UNROLL for (uint i = 0; i < HIGH * WIDE; i++) {
      uint row = top + i / WIDE * SIZE - pass, at = row * PASS_STRIDE + (left + i % WIDE * SIZE) / 4;
      if (row < PASS_ROWS) coopMatStore(sums[i / WIDE][i % WIDE], tiles, at, PASS_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
    }
    barrier();
    // All loads come before the first store, which they could not pass. A line has room for a whole last quad.
    vec4 results[ITEMS];
    uint numbers[ITEMS], quad = thread % QUADS, column = first_tile * TILE + 4 * quad;
    UNROLL for (uint i = 0; i < ITEMS; i++) {
      uint row = (i * THREADS + thread) / QUADS, number = numbers[i] = line_of(min(pass + row, live - 1));
      float factor = get(factors, source_of(number), 0);
      vec4 first = factor * uintBitsToFloat(tiles[row * PASS_STRIDE + quad]);
      vec4 up = factor * uintBitsToFloat(tiles[row * PASS_STRIDE + quad + PAIRED * WIDTH / 8]);
      UNROLL for (uint j = 0; j < 4; j++)
        results[i][j] = finished(number / LINES_OF_ROW, number % LINES_OF_ROW, min(column + j, outputs - 1), first[j], up[j]);
      results[i] += ADDED(OwnQuads, number / LINES_OF_ROW, min(column, outputs - 1) / 4);
    }
    UNROLL for (uint i = 0; i < ITEMS; i++)
      if (pass + (i * THREADS + thread) / QUADS < live && column < outputs)
        OwnQuads(output_line(numbers[i] / LINES_OF_ROW, numbers[i] % LINES_OF_ROW)).at[column / 4] = results[i];
    barrier();
  }
}

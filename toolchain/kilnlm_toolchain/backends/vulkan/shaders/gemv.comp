// A projection of up to ROWS rows. A thread takes one row of each of STREAMS tiles, and every SLICES-th block.
// Quantised weights meet an input of 8-bit codes. Each row gets the same sums in the same order, whatever ROWS is.
#include "projection.glsl"

const uint SLICES = THREADS / TILE;
uint own = thread % TILE, slice = thread / TILE;

shared float partial[STREAMS][ROWS][THREADS];
#ifdef HAS_PREPARED
uvec4 rounded(uint row, uint i, uint block, uint part) {
  uint64_t start = line(prepared, row / FEW_ROWS * FEW_ROWS) + row % FEW_ROWS * 48;
  return FourWords(start + block * (FEW_ROWS * 48)).at[i * 3 + part];
}
void keep_rounded(uint row, uint block, uint part, uvec4 words) {}
#else
shared uvec4 kept[QUANTISED != 0 ? 3 * ALL_BLOCKS : 1];
uvec4 rounded(uint row, uint i, uint block, uint part) { return kept[QUANTISED * (block * 3 + part)]; }
void keep_rounded(uint row, uint block, uint part, uvec4 words) {
  if (QUANTISED != 0) kept[QUANTISED * (block * 3 + part)] = words;
}
#endif

uint row = push.first + group.x * ROWS;
float sums[STREAMS][ROWS];
Raw next[DEPTH][STREAMS];

void fetch(const Format f, const uint depth, const uint stream, uint block) {
  uint expert = 0;
  block = min(block, ALL_BLOCKS - 1);
#ifdef HAS_ROUTES
  expert = expert_of(row, group.z + block / BLOCKS);
#endif
  uint64_t tile = tile_at(f, PAIRED * stream != 0, PAIRED != 0 ? 0 : stream, expert);
  next[depth][stream] = load_block(f, tile, BLOCKS, JOINED > 1 ? block % BLOCKS : block, own);
}

void fetch_all(const uint depth, uint block) {
  fetch(FORMAT, depth, 0, block);
  if (STREAMS > 1) fetch(SECOND_FORMAT, depth, STREAMS - 1, block);
}

void add_floats(const Format f, Raw raw, const uint stream, uint block) {
  UNROLL for (uint j = 0; j < 8; j++) {
    vec4 w = weighted(float_weights(f, raw, j), 8 * block + j);
    UNROLL for (uint i = 0; i < ROWS; i++) {
      vec4 a = input_quad(i == 0 ? row : min(row + i, row_count() - 1), 8 * block + j);
      precise float sum = fma(w.w, a.w, fma(w.z, a.z, fma(w.y, a.y, fma(w.x, a.x, sums[stream][i]))));
      sums[stream][i] = sum;
    }
  }
}

float plus_codes(const Format f, float before, Block w, ivec4 low, ivec4 high, vec4 a) {
  int first = 0, second = 0;
  UNROLL for (uint j = 0; j < 4; j++) first += dotPacked4x8EXT(w.codes[j], low[j]);
  second = has_halves(f) ? 0 : first;
  UNROLL for (uint j = 0; j < 4; j++) second += dotPacked4x8EXT(w.codes[4 + j], high[j]);
  precise float sum = fma(w.scale.y * a.x, float(second), before);
  if (has_halves(f)) sum = fma(w.scale.x * a.x, float(first), sum);
  if (f.zero == 0 && f.scale_bits < 32) return sum;
  sum = has_halves(f) ? fma(w.offset.x, a.y, fma(w.offset.y, a.z, sum)) : fma(w.offset.x, a.w, sum);
  return sum;
}

void add(Raw first, Raw second, uint block) {
  if (is_float(FORMAT)) add_floats(FORMAT, first, 0, block);
  if (STREAMS > 1 && is_float(SECOND_FORMAT)) add_floats(SECOND_FORMAT, second, STREAMS - 1, block);
#if QUANTISED
  Block w = decode(FORMAT, first, own), other = decode(SECOND_FORMAT, second, own);
  UNROLL for (uint i = 0; i < ROWS; i++) {
    ivec4 low = ivec4(rounded(row, i, block, 0)), high = ivec4(rounded(row, i, block, 1));
    vec4 a = uintBitsToFloat(rounded(row, i, block, 2));
    if (!is_float(FORMAT)) sums[0][i] = plus_codes(FORMAT, sums[0][i], w, low, high, a);
    if (STREAMS > 1 && !is_float(SECOND_FORMAT))
      sums[STREAMS - 1][i] = plus_codes(SECOND_FORMAT, sums[STREAMS - 1][i], other, low, high, a);
  }
#endif
}

void main() {
  find_task(group.y);
#ifdef HAS_ROUTES
  if (row >= row_count()) return;
#endif
#if IN_HEAD
  if (first_tile * TILE >= control.vocabulary) return;
#endif
  UNROLL for (uint depth = 0; depth < DEPTH; depth++) fetch_all(depth, depth * SLICES + slice);
  if (row >= row_count()) return;
  load_levels();
#ifndef HAS_PREPARED
  float squares = round_row(row);
  barrier();
#endif

  UNROLL for (uint i = 0; i < ROWS; i++) sums[0][i] = sums[STREAMS - 1][i] = 0;
  for (uint first = 0; first < ALL_BLOCKS; first += DEPTH * SLICES) {
    UNROLL for (uint depth = 0; depth < DEPTH; depth++) {
      uint block = first + depth * SLICES + slice;
      Raw now[STREAMS] = next[depth];
      if (block + DEPTH * SLICES < ALL_BLOCKS) fetch_all(depth, block + DEPTH * SLICES);
      if (ALL_BLOCKS % (DEPTH * SLICES) == 0 || block < ALL_BLOCKS) add(now[0], now[STREAMS - 1], block);
    }
  }

  UNROLL for (uint i = 0; i < ROWS; i++) partial[0][i][thread] = sums[0][i], partial[STREAMS - 1][i][thread] = sums[STREAMS - 1][i];
#ifndef HAS_PREPARED
  float factor = norm_factor(squares);
#endif
  barrier();
  for (uint item = slice; item < ROWS * TASK_TILES && row + item % ROWS < row_count(); item += SLICES) {
    uint i = item % ROWS, tile = item / ROWS;
#ifdef HAS_PREPARED
    float factor = get(factors, row + i, 0);
#endif
    precise vec2 both = vec2(0);
    UNROLL for (uint at = 0; at < THREADS; at += TILE) both += vec2(partial[tile][i][at + own], partial[STREAMS - 1][i][at + own]);
    both *= factor;
    uint column = (first_tile + tile) * TILE + own;
    if (column >= outputs) continue;
    precise float value = ADDED(OwnFloats, row + i, column) + finished(row + i, group.z, column, both.x, both.y);
    OwnFloats(output_line(row + i, group.z)).at[column] = value;
  }
}

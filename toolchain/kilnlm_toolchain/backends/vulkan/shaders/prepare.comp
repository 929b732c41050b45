// Readies a row for a projection, once for all its workgroups: as 8-bit codes, or with HALVES as 16-bit floats.
#include "input.glsl"

void keep_rounded(uint row, uint block, uint part, uvec4 words) {
  OwnWords(line(prepared, row / FEW_ROWS * FEW_ROWS)).at[(block * FEW_ROWS + row % FEW_ROWS) * 3 + part] = words;
}

void main() {
  if (push.first + group.x >= row_count()) return;
  uint row = (push.first + group.x) * gl_NumWorkGroups.y + group.y;  // several, if they are experts' hidden rows
#if HALVES
  float squares = 0, top = 0;
  for (uint i = thread; i < 4 * BLOCKS; i += THREADS) {
    vec4 a = input_quad(row, 2 * i), b = input_quad(row, 2 * i + 1);
    squares = plus_squares(plus_squares(squares, a), b);
    top = max(top, uintBitsToFloat(magnitude(weighted(a, 2 * i), weighted(b, 2 * i + 1))));
  }
  // A power of two brings the row into the range of halves.
  float unit = uintBitsToFloat(floatBitsToUint(max(largest_of_all(top), 1e-25)) & 0x7F800000u) / 1024;
  for (uint i = thread; i < 4 * BLOCKS; i += THREADS) {
    vec4 a = weighted(input_quad(row, 2 * i), 2 * i) / unit, b = weighted(input_quad(row, 2 * i + 1), 2 * i + 1) / unit;
    OwnWords(line(prepared, row)).at[i] = uvec4(packHalf2x16(a.xz), packHalf2x16(a.yw), packHalf2x16(b.xz), packHalf2x16(b.yw));
  }
  float factor = unit * norm_factor(squares);
#else
  float factor = norm_factor(round_row(row));
#endif
  if (thread == 0) put(factors, row, 0, factor);
}

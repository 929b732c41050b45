// Keys and values in a page. Places count 16 bytes from the state's start, and a head is padded to PADDED elements.
#ifdef CACHE_TYPE_F32
const uint HEAD_ITEMS = PADDED / 4;
coherent POINTER(Pairs, vec2, 8);
#define Pair vec2
vec2 unpacked(Pair pair) { return pair; }
Pair packed(vec2 pair) { return pair; }
void load_eight(uint place, uint i, out vec4 low, out vec4 high) {
  SharedQuads quads = SharedQuads(control.state + uint64_t(place) * 16);
  low = quads.at[2 * i], high = quads.at[2 * i + 1];
}
#else
const uint HEAD_ITEMS = PADDED / 8;
coherent POINTER(Pairs, uint, 4);
#define Pair uint
vec2 unpacked(Pair pair) { return unpackHalf2x16(pair); }
Pair packed(vec2 pair) { return packHalf2x16(pair); }
coherent POINTER(Eights, uvec4, 16);
void load_eight(uint place, uint i, out vec4 low, out vec4 high) {
  uvec4 words = Eights(control.state + uint64_t(place) * 16).at[i];
  low = vec4(unpacked(words.x), unpacked(words.y)), high = vec4(unpacked(words.z), unpacked(words.w));
}
#endif
Pairs pairs_at(uint place) { return Pairs(control.state + uint64_t(place) * 16); }

#ifdef PAGE_UNITS
uint layer_place(uint slot, uint position) {
  return page_start(CACHE, slot, position / PAGE, PAGE_UNITS) * (UNIT / 16) + page_offset / 16;
}
#endif

// RoPE turns element i together with this one, and gives `own * factors.x + partner * factors.y`.
uint partner_of(uint i, uint turned, bool halves) { return i >= turned ? i : halves ? (i + turned / 2) % turned : i ^ 1; }
vec2 rotation_of(Lines table, uint row, uint i, uint turned, bool halves) {
  if (i >= turned) return vec2(1, 0);
  uint pair = halves ? i % (turned / 2) : i / 2;
  return vec2(get(table, row, pair), get(table, row, turned / 2 + pair) * (partner_of(i, turned, halves) > i ? -1 : 1));
}

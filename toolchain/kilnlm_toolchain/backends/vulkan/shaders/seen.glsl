// What attend.comp and flash.comp share: which positions a row sees, and where their keys and values lie.
// A page holds [keys, values][KV head][position][element].
#include "cache.glsl"

const uint GROUPS = HEADS / KV_HEADS / GROUP;  // of the heads of one KV head
uint row = ROW, kv_head = group.y / GROUPS, first_head = group.y * GROUP;
Row own;

#ifdef HAS_ENTRIES  // an encoder has them in its scratch, [row][KV head][key, value]
const uint VALUES_AFTER = HEAD_ITEMS;
uint position_items = entries.stride / 4;
uint place_of(uint position) {
  return uint((line(entries, row - own.position + position) - control.state) / 16) + kv_head * 2 * HEAD_ITEMS;
}
#else
const uint VALUES_AFTER = KV_HEADS * PAGE * HEAD_ITEMS, position_items = HEAD_ITEMS;
uint place_of(uint position) { return layer_place(own.slot, position) + (kv_head * PAGE + position % PAGE) * HEAD_ITEMS; }
#endif

void find_seen(Row of, out uint start, out uint end) {
#ifdef HAS_K
  end = of.position + 1;
#else
  end = of.position - control.drafted;
#endif
  start = WINDOW > 0 && end > WINDOW ? end - WINDOW : 0;
  end += AHEAD != 0 ? of.ahead : CAUSAL == 0 ? min(of.ahead, WINDOW - 1u) : 0;
}

// What a head's weighted values are divided by.
float divisor(uint head, float top, float total) {
#ifdef HAS_SINKS
  total += exp(min(sinks.at[first_head + head] - top, 80));
#endif
  return max(total, 1e-30);
}

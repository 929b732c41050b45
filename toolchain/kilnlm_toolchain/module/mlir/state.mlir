// Making a state, and mapping its pages. `kilnlm_runtime.bundle.state` gives the layout.

util.global private @end_tokens = #flow.parameter.named<"${scope}"::"${end_tokens}"> : ${stop}

util.func private @set_word(%index: index, %value: index, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %at = arith.muli %index, %c4 : index
  %narrow = arith.index_cast %value : index to i32
  %word = flow.tensor.splat %narrow : tensor<1xi32>
  %bytes = flow.tensor.bitcast %word : tensor<1xi32> -> tensor<4xi8>
  %after = flow.tensor.update %bytes, %state[%at] : tensor<4xi8> -> %state as tensor<?xi8>{%size}
  util.return %after : tensor<?xi8>
}

util.func private @pool_start(%lean: i1) -> index {
  %unit = arith.constant ${unit} : index
  %bytes = util.call @scratch_end(%lean) : (i1) -> index
  %start = arith.ceildivui %bytes, %unit : index
  util.return %start : index
}

util.func private @pool(%units: index, %lean: i1) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %unit = arith.constant ${unit} : index
  %most = arith.constant ${most_units} : index
  %fits = arith.cmpi ule, %units, %most : index
  cf.assert %fits, "RESOURCE_EXHAUSTED: a pool has at most ${most_units} units"
  %start = util.call @pool_start(%lean) : (i1) -> index
  %end = arith.addi %start, %units : index
  %size = arith.muli %end, %unit : index
  %blank = flow.tensor.empty : tensor<?xi8>{%size}
  %unmapped = util.call @set_word(%c0, %c0, %blank) : (index, index, tensor<?xi8>) -> tensor<?xi8>
  %details = arith.constant ${details_word} : index
  %plain = util.call @set_word(%details, %c0, %unmapped) : (index, index, tensor<?xi8>) -> tensor<?xi8>
  %started = util.call @set_word(%c2, %start, %plain) : (index, index, tensor<?xi8>) -> tensor<?xi8>
  %bounded = util.call @set_word(%c3, %end, %started) : (index, index, tensor<?xi8>) -> tensor<?xi8>
  %state = util.call @open(%lean, %bounded) : (i1, tensor<?xi8>) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_new_pool(%units: i32, %lean: i32) -> tensor<?xi8> {
  %zero = arith.constant 0 : i32
  %count = arith.index_cast %units : i32 to index
  %is_lean = arith.cmpi ne, %lean, %zero : i32
  %state = util.call @pool(%count, %is_lean) : (index, i1) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_map_pages(%table: tensor<?x?x?xi32>, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %expected = arith.constant ${caches} : index
  %room = arith.constant ${table_bytes} : index
  %at = arith.constant ${header_bytes} : index
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %caches = tensor.dim %table, %c0 : tensor<?x?x?xi32>
  %slots = tensor.dim %table, %c1 : tensor<?x?x?xi32>
  %pages = tensor.dim %table, %c2 : tensor<?x?x?xi32>
  %lines = arith.muli %caches, %slots : index
  %words = arith.muli %lines, %pages : index
  %length = arith.shli %words, %c2 : index
  %whole = arith.cmpi eq, %caches, %expected : index
  %fits = arith.cmpi ule, %length, %room : index
  %valid = arith.andi %whole, %fits : i1
  cf.assert %valid, "a page table is for ${caches} caches, and has at most ${table_bytes} bytes"
  %bytes = flow.tensor.bitcast %table : tensor<?x?x?xi32>{%caches, %slots, %pages} -> tensor<?xi8>{%length}
  %mapped = flow.tensor.update %bytes, %state[%at] : tensor<?xi8>{%length} -> %state as tensor<?xi8>{%size}
  %counted = util.call @set_word(%c0, %slots, %mapped) : (index, index, tensor<?xi8>) -> tensor<?xi8>
  %after = util.call @set_word(%c1, %pages, %counted) : (index, index, tensor<?xi8>) -> tensor<?xi8>
  util.return %after : tensor<?xi8>
}

util.func private @bytes_of(%units: i32) -> index {
  %unit = arith.constant ${unit} : index
  %count = arith.index_castui %units : i32 to index
  %bytes = arith.muli %count, %unit : index
  util.return %bytes : index
}

// IREE checks both ranges.
util.func private @run_copy_pages(%source: tensor<?xi8>, %from: i32, %to: i32, %units: i32, %state: tensor<?xi8>) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %source_size = tensor.dim %source, %c0 : tensor<?xi8>
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %start = util.call @bytes_of(%from) : (i32) -> index
  %at = util.call @bytes_of(%to) : (i32) -> index
  %length = util.call @bytes_of(%units) : (i32) -> index
  %pages = flow.tensor.slice %source[%start for %length] : tensor<?xi8>{%source_size} -> tensor<?xi8>{%length}
  %after = flow.tensor.update %pages, %state[%at] : tensor<?xi8>{%length} -> %state as tensor<?xi8>{%size}
  util.return %after : tensor<?xi8>
}

// One cache's part of a table, for pages of `units` from `start` on. A slot has `own`, which it uses in a ring.
util.func private @fixed_lines(%start: index, %slots: index, %pages: index, %own: index, %units: index) -> tensor<1x?x?xi32> {
  %blank = tensor.empty(%slots, %pages) : tensor<1x?x?xi32>
  %lines = linalg.generic {indexing_maps = [affine_map<(a, b, c) -> (a, b, c)>], iterator_types = ["parallel", "parallel", "parallel"]}
      outs(%blank : tensor<1x?x?xi32>) {
  ^entry(%unused: i32):
    %slot = linalg.index 1 : index
    %page = linalg.index 2 : index
    %first = arith.muli %slot, %own : index
    %turn = arith.remui %page, %own : index
    %number = arith.addi %first, %turn : index
    %offset = arith.muli %number, %units : index
    %place = arith.addi %start, %offset : index
    %entry = arith.index_cast %place : index to i32
    linalg.yield %entry : i32
  } -> tensor<1x?x?xi32>
  util.return %lines : tensor<1x?x?xi32>
}

util.func private @slots_state(%slots: i32, %lean: i1) -> tensor<?xi8> {
  %count = arith.index_cast %slots : i32 to index
  %positions = arith.constant ${slot_context} : index
  %forgets = arith.constant false
  %state = util.call @fixed_state(%count, %positions, %forgets, %lean) : (index, index, i1, i1) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_new_state(%slots: i32) -> tensor<?xi8> {
  %lean = arith.constant false
  %state = util.call @slots_state(%slots, %lean) : (i32, i1) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

util.func private @run_new_lean_state(%slots: i32) -> tensor<?xi8> {
  %lean = arith.constant true
  %state = util.call @slots_state(%slots, %lean) : (i32, i1) -> tensor<?xi8>
  util.return %state : tensor<?xi8>
}

// The rows for `count` tokens of slot 0, from position `start` on. `mark` is `LongRope`'s, or 0.
util.func private @rows_of(%tokens: tensor<?xi32>, %start: index, %count: index, %mark: i32) -> tensor<3x?xi32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %blank = tensor.empty(%count) : tensor<3x?xi32>
  %rows = linalg.generic {indexing_maps = [affine_map<(a, b) -> (a, b)>], iterator_types = ["parallel", "parallel"]}
      outs(%blank : tensor<3x?xi32>) {
  ^entry(%unused: i32):
    %line = linalg.index 0 : index
    %row = linalg.index 1 : index
    %at = arith.addi %start, %row : index
    %plain = tensor.extract %tokens[%at] : tensor<?xi32>
    %token = arith.addi %plain, %mark : i32
    %position = arith.index_cast %at : index to i32
    %is_token = arith.cmpi eq, %line, %c0 : index
    %is_slot = arith.cmpi eq, %line, %c1 : index
    %other = arith.select %is_slot, %zero, %position : i32
    %value = arith.select %is_token, %token, %other : i32
    linalg.yield %value : i32
  } -> tensor<3x?xi32>
  util.return %rows : tensor<3x?xi32>
}

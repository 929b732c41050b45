// An encoder's entry points; see `kilnlm_runtime.bundle.abi`. A backend defines these:
//
//     @scratch_size(rows: index) -> index
//     @ready(scratch) -> scratch                 whose bytes may be anything
//     @encode_texts(tokens, lengths, floats, first: i32, end: i32, results: index, scratch) -> (tensor<?xWIDTHxf32>, scratch)

util.func private @scratch_bytes(%rows: index) -> index {
  %c1 = arith.constant 1 : index
  %chunk = arith.constant ${chunk} : index
  %last = arith.subi %rows, %c1 : index
  %fits = arith.cmpi ult, %last, %chunk : index
  cf.assert %fits, "a call takes 1 to ${chunk} tokens"
  %size = util.call @scratch_size(%rows) : (index) -> index
  util.return %size : index
}

util.func private @scratch_for(%rows: index) -> tensor<?xi8> {
  %size = util.call @scratch_bytes(%rows) : (index) -> index
  %blank = flow.tensor.empty : tensor<?xi8>{%size}
  %scratch = util.call @ready(%blank) : (tensor<?xi8>) -> tensor<?xi8>
  util.return %scratch : tensor<?xi8>
}

util.func private @run(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>, %floats: tensor<?x?xf32>, %first: i32, %end: i32, %scratch: tensor<?xi8>)
    -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %group = arith.constant ${group} : index
  %given_width = arith.constant ${given_width} : index
  %count = tensor.dim %tokens, %c1 : tensor<2x?xi32>
  %texts = tensor.dim %lengths, %c0 : tensor<?xi32>
  %size = tensor.dim %scratch, %c0 : tensor<?xi8>
  %needed = util.call @scratch_bytes(%count) : (index) -> index
  %roomy = arith.cmpi uge, %size, %needed : index
  cf.assert %roomy, "the scratch was made for fewer tokens"
  %last_text = arith.subi %texts, %c1 : index
  %possible = arith.cmpi ult, %last_text, %count : index
  cf.assert %possible, "a call has at least one text, and a token for each"
  %float_rows = tensor.dim %floats, %c0 : tensor<?x?xf32>
  %float_width = tensor.dim %floats, %c1 : tensor<?x?xf32>
  %each = arith.cmpi eq, %float_rows, %count : index
  %whole = arith.cmpi eq, %float_width, %given_width : index
  %unused = arith.cmpi eq, %given_width, %c0 : index
  %fitting = arith.andi %each, %whole : i1
  %usable = arith.ori %fitting, %unused : i1
  cf.assert %usable, "each token needs a row of ${given_width} floats"
  %by_text = arith.cmpi eq, %group, %c0 : index
  %divisor = arith.maxui %group, %c1 : index
  %groups = arith.ceildivui %count, %divisor : index
  %results = arith.select %by_text, %texts, %groups : index
  %out, %after = util.call @encode_texts(%tokens, %lengths, %floats, %first, %end, %results, %scratch)
      : (tensor<2x?xi32>, tensor<?xi32>, tensor<?x?xf32>, i32, i32, index, tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>)
  util.return %out, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

util.func private @no_floats() -> tensor<?x?xf32> {
  %c1 = arith.constant 1 : index
  %zero = arith.constant dense<0.0> : tensor<1x1xf32>
  %floats = flow.tensor.reshape %zero : tensor<1x1xf32> -> tensor<?x?xf32>{%c1, %c1}
  util.return %floats : tensor<?x?xf32>
}

util.func public @encode(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>${floats_argument}) -> tensor<?x${width}xf32> {
  %c1 = arith.constant 1 : index
  %first = arith.constant 0 : i32
  %end = arith.constant ${ops} : i32
  ${floats_otherwise}
  %count = tensor.dim %tokens, %c1 : tensor<2x?xi32>
  %scratch = util.call @scratch_for(%count) : (index) -> tensor<?xi8>
  %out, %after = util.call @run(%tokens, %lengths, %floats, %first, %end, %scratch)
      : (tensor<2x?xi32>, tensor<?xi32>, tensor<?x?xf32>, i32, i32, tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>)
  util.return %out : tensor<?x${width}xf32>
}

util.func public @new_scratch(%tokens: i32) -> tensor<?xi8> {
  %count = arith.index_cast %tokens : i32 to index
  %scratch = util.call @scratch_for(%count) : (index) -> tensor<?xi8>
  util.return %scratch : tensor<?xi8>
}

util.func public @encode_ops(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>${floats_argument}, %first: i32, %end: i32, %scratch: tensor<?xi8>)
    -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  ${floats_otherwise}
  %out, %after = util.call @run(%tokens, %lengths, %floats, %first, %end, %scratch)
      : (tensor<2x?xi32>, tensor<?xi32>, tensor<?x?xf32>, i32, i32, tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>)
  util.return %out, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

// An encoder's entry points. See `kilnlm_runtime.bundle.abi`.

util.global private @weights = #flow.parameter.named<"${scope}"::"${parameter}"> : ${weights}

util.func private @scratch_bytes(%rows: index) -> index {
  %c1 = arith.constant 1 : index
  %chunk = arith.constant ${chunk} : index
  %last = arith.subi %rows, %c1 : index
  %fits = arith.cmpi ult, %last, %chunk : index
  cf.assert %fits, "a call takes 1 to ${chunk} tokens"
  %spare = arith.constant ${spare_rows} : index
  %row_bytes = arith.constant ${row_bytes} : index
  %each = arith.constant ${private_bytes} : index
  %workers = util.global.load @workers : index
  %private = arith.muli %workers, %each : index
  %room = arith.addi %rows, %spare : index
  %shared = arith.muli %room, %row_bytes : index
  %size = arith.addi %private, %shared : index
  util.return %size : index
}

util.func private @run(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>${floats_parameter}, %first: i32, %end: i32, %scratch: tensor<?xi8>)
    -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %count = tensor.dim %tokens, %c1 : tensor<2x?xi32>
  %texts = tensor.dim %lengths, %c0 : tensor<?xi32>
  %size = tensor.dim %scratch, %c0 : tensor<?xi8>
  %needed = util.call @scratch_bytes(%count) : (index) -> index
  %roomy = arith.cmpi uge, %size, %needed : index
  cf.assert %roomy, "the scratch was made for fewer tokens"
${check_floats}
  %count_i32 = arith.index_cast %count : index to i32
  %texts_i32 = arith.index_cast %texts : index to i32
  %workers = util.global.load @workers : index
  %weights = util.global.load @weights : ${weights}
  %counters = flow.tensor.splat %zero : ${counters}
  %spent, %after, %out = flow.dispatch @kernels::@forward[%workers](
      %count_i32, %texts_i32, %first, %end, ${bound}%weights, %tokens, %lengths, %counters, %scratch)
      : (i32, i32, i32, i32, ${bound_type}${weights}, tensor<2x?xi32>{%count}, tensor<?xi32>{%texts}, ${counters}, tensor<?xi8>{%size})
      -> (%counters, %scratch{%size}, tensor<?x${width}xf32>{${results}})
  util.return %out, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

util.func public @encode(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>${floats_parameter}) -> tensor<?x${width}xf32> {
  %c1 = arith.constant 1 : index
  %first = arith.constant 0 : i32
  %end = arith.constant ${ops} : i32
  %count = tensor.dim %tokens, %c1 : tensor<2x?xi32>
  %size = util.call @scratch_bytes(%count) : (index) -> index
  %scratch = flow.tensor.empty : tensor<?xi8>{%size}
  %out, %after = util.call @run(%tokens, %lengths${floats}, %first, %end, %scratch)
      : (tensor<2x?xi32>, tensor<?xi32>${floats_type}, i32, i32, tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>)
  util.return %out : tensor<?x${width}xf32>
}

util.func public @new_scratch(%tokens: i32) -> tensor<?xi8> {
  %count = arith.index_cast %tokens : i32 to index
  %size = util.call @scratch_bytes(%count) : (index) -> index
  %scratch = flow.tensor.empty : tensor<?xi8>{%size}
  util.return %scratch : tensor<?xi8>
}

util.func public @encode_ops(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>${floats_parameter}, %first: i32, %end: i32, %scratch: tensor<?xi8>)
    -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %out, %after = util.call @run(%tokens, %lengths${floats}, %first, %end, %scratch)
      : (tensor<2x?xi32>, tensor<?xi32>${floats_type}, i32, i32, tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>)
  util.return %out, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

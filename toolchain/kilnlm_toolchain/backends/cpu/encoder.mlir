// See mlir/encoder.mlir.

util.global private @weights = #flow.parameter.named<"${scope}"::"${parameter}"> : ${weights}

util.func private @scratch_size(%rows: index) -> index {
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

util.func private @ready(%scratch: tensor<?xi8>) -> tensor<?xi8> {
  util.return %scratch : tensor<?xi8>
}

util.func private @encode_texts(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>, %floats: tensor<?x?xf32>, %first: i32, %end: i32,
    %results: index, %scratch: tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %count = tensor.dim %tokens, %c1 : tensor<2x?xi32>
  %texts = tensor.dim %lengths, %c0 : tensor<?xi32>
  %float_rows = tensor.dim %floats, %c0 : tensor<?x?xf32>
  %float_width = tensor.dim %floats, %c1 : tensor<?x?xf32>
  %size = tensor.dim %scratch, %c0 : tensor<?xi8>
  %count_i32 = arith.index_cast %count : index to i32
  %texts_i32 = arith.index_cast %texts : index to i32
  %results_i32 = arith.index_cast %results : index to i32
  %workers = util.global.load @workers : index
  %weights = util.global.load @weights : ${weights}
  %counters = flow.tensor.splat %zero : ${counters}
  %spent, %after, %out = flow.dispatch @kernels::@forward[%workers](
      %count_i32, %texts_i32, %results_i32, %first, %end, %weights, %tokens, %lengths, %floats, %counters, %scratch)
      : (i32, i32, i32, i32, i32, ${weights}, tensor<2x?xi32>{%count}, tensor<?xi32>{%texts}, tensor<?x?xf32>{%float_rows, %float_width},
         ${counters}, tensor<?xi8>{%size})
      -> (%counters, %scratch{%size}, tensor<?x${width}xf32>{%results})
  util.return %out, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

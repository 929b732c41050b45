util.global private @weights = #flow.parameter.named<"${scope}"::"${parameter}"> : ${weights}
${ngrams_global}

util.func private @scratch_end(%lean: i1) -> index {
  %shared_end = arith.constant ${shared_end} : index
  %each = arith.constant ${private_bytes} : index
  %workers = util.global.load @workers : index
  %private = arith.muli %workers, %each : index
  %end = arith.addi %shared_end, %private : index
  util.return %end : index
}

util.func private @open(%lean: i1, %state: tensor<?xi8>) -> tensor<?xi8> {
  util.return %state : tensor<?xi8>
}

// See mlir/dispatch.mlir.
util.func private @dispatch(%rows: tensor<3x?xi32>, %stop: ${stop}, %records: tensor<?x?xi32>, %masks: tensor<?x?xi32>, %state: tensor<?xi8>,
    %out_words: index, %output: i32, %skip: i32, %steps: i32, %ops: i32, %record_words: i32, %mask_words: i32, %words: i32)
    -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %count = util.call @count_of(%rows) : (tensor<3x?xi32>) -> index
  %count_i32 = arith.index_cast %count : index to i32
  %out_words_i32 = arith.index_cast %out_words : index to i32
  %record_lines = tensor.dim %records, %c0 : tensor<?x?xi32>
  %record_width = tensor.dim %records, %c1 : tensor<?x?xi32>
  %mask_lines = tensor.dim %masks, %c0 : tensor<?x?xi32>
  %mask_width = tensor.dim %masks, %c1 : tensor<?x?xi32>
  %size = tensor.dim %state, %c0 : tensor<?xi8>
  %workers = util.global.load @workers : index
  %weights = util.global.load @weights : ${weights}
  ${load_ngrams}
  %counters = flow.tensor.splat %zero : ${counters}
  %spent, %after, %out, %taken = flow.dispatch @kernels::@forward[%workers](
      %output, %count_i32, %skip, %steps, %ops, %record_words, %mask_words, %words, %out_words_i32,
      ${ngrams}%weights, %rows, %stop, %records, %masks, %counters, %state)
      : (i32, i32, i32, i32, i32, i32, i32, i32, i32, ${ngrams_type}${weights}, tensor<3x?xi32>{%count}, ${stop},
         tensor<?x?xi32>{%record_lines, %record_width}, tensor<?x?xi32>{%mask_lines, %mask_width}, ${counters}, tensor<?xi8>{%size})
      -> (%counters, %state{%size}, tensor<?xi32>{%out_words}, tensor<1xi32>)
  util.return %out, %taken, %after : tensor<?xi32>, tensor<1xi32>, tensor<?xi8>
}

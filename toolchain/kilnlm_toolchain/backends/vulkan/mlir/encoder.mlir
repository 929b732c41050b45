// What the encoder's entry points build on.

util.func private @scratch_size(%rows: index) -> index {
  %size = affine.apply affine_map<()[n] -> ((((n ceildiv 8) * 8 * ${row_bytes}) ceildiv ${unit}) * ${unit})>()[%rows]
  util.return %size : index
}

util.func private @ready(%scratch: tensor<?xi8>) -> tensor<?xi8> {
  util.return %scratch : tensor<?xi8>
}

util.func private @encode_texts(%tokens: tensor<2x?xi32>, %lengths: tensor<?xi32>, %floats: tensor<?x?xf32>, %first: i32, %end: i32, %results: index,
    %scratch: tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %yes = arith.constant true
  %ops = arith.constant ${ops} : index
  %row_bytes = arith.constant ${row_bytes} : i32
  %none = arith.constant ${stage_none} : index
  %report = arith.constant ${stage_hidden} : index
  %count = tensor.dim %tokens, %c1 : tensor<2x?xi32>
  %texts = tensor.dim %lengths, %c0 : tensor<?xi32>
  %size = tensor.dim %scratch, %c0 : tensor<?xi8>
  %float_rows = tensor.dim %floats, %c0 : tensor<?x?xf32>
  %float_width = tensor.dim %floats, %c1 : tensor<?x?xf32>
  %tokens_buffer = hal.tensor.export %tokens : tensor<2x?xi32>{%count} -> !hal.buffer
  %lengths_buffer = hal.tensor.export %lengths : tensor<?xi32>{%texts} -> !hal.buffer
  %scratch_buffer = hal.tensor.export %scratch : tensor<?xi8>{%size} -> !hal.buffer
  %given = arith.constant ${has_floats}
  %floats_buffer = scf.if %given -> !hal.buffer {
    %exported = hal.tensor.export %floats : tensor<?x?xf32>{%float_rows, %float_width} -> !hal.buffer
    scf.yield %exported : !hal.buffer
  } else {
    scf.yield %tokens_buffer : !hal.buffer
  }
  %out_words = affine.apply affine_map<()[n] -> (n * ${width})>()[%results]
  %out_bytes = affine.apply affine_map<()[n] -> (n * 4)>()[%out_words]
  %out_buffer = util.call @for_result(%out_bytes) : (index) -> !hal.buffer

  %count_i32 = arith.index_cast %count : index to i32
  %texts_i32 = arith.index_cast %texts : index to i32
  %wanted = arith.index_cast %results : index to i32
  %out_words_i32 = arith.index_cast %out_words : index to i32
  %call = util.list.construct [%zero : i32, %count_i32 : i32, %zero : i32, %wanted : i32, %texts_i32 : i32, %zero : i32, %zero : i32, %zero : i32, %zero : i32, %out_words_i32 : i32, %zero : i32, %row_bytes : i32] : !util.list<i32>
  %bound = util.call @announce(%call, %tokens_buffer, %lengths_buffer, %floats_buffer, %tokens_buffer, %scratch_buffer, %out_buffer)
      : (!util.list<i32>, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer, !hal.buffer) -> !util.list<!hal.buffer>
  %body = util.call @shape(%count_i32, %yes) : (i32, i1) -> index
  %tail = util.call @shape(%wanted, %yes) : (i32, i1) -> index
  %asked_first = arith.index_castui %first : i32 to index
  %asked_end = arith.index_castui %end : i32 to index
  %first_op = arith.minui %asked_first, %ops : index
  %end_op = arith.minui %asked_end, %ops : index
  %finishes = arith.cmpi eq, %end_op, %ops : index
  %closing = arith.select %finishes, %report, %none : index
  util.call @turn(%first_op, %end_op, %closing, %body, %tail, %count_i32, %bound) : (index, index, index, index, index, i32, !util.list<!hal.buffer>) -> ()
  util.call @finish() : () -> ()
  %done:2 = util.optimization_barrier %out_buffer, %scratch_buffer : !hal.buffer, !hal.buffer
  %out = hal.tensor.import %done#0 : !hal.buffer -> tensor<?x${width}xf32>{%results}
  %after = hal.tensor.import %done#1 : !hal.buffer -> tensor<?xi8>{%size}
  util.return %out, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

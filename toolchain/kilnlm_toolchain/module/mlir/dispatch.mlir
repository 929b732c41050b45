// Every step function, for a backend whose calls are all one
//
//     @dispatch(rows, stop, records, masks, state, out_words: index,
//               output, skip, steps, ops, record_words, mask_words, words: i32) -> (tensor<?xi32>, taken: tensor<1xi32>, state)
//
// `output` is an `entry_points.Output`, of `out_words` in all and `words` for each token. `ops` bounds the ops that run.
// Where the output needs drafts, all ops run, and it bounds the tokens that a draft may have: from 1 to the vocabulary's size.
// `record_words` and `mask_words` are 0 if there are none.

util.func private @count_of(%rows: tensor<3x?xi32>) -> index {
  %c1 = arith.constant 1 : index
  %chunk = arith.constant ${chunk} : index
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %fits = arith.cmpi ult, %last, %chunk : index
  cf.assert %fits, "a call takes 1 to ${chunk} rows"
  util.return %count : index
}

util.func private @count_after(%rows: tensor<3x?xi32>, %skip: i32) -> index {
  %count = util.call @count_of(%rows) : (tensor<3x?xi32>) -> index
  %first = arith.index_cast %skip : i32 to index
  %some = arith.cmpi ult, %first, %count : index
  cf.assert %some, "at least one row must be left after those that are skipped"
  %wanted = arith.subi %count, %first : index
  util.return %wanted : index
}

// One step, with `width` words of output for each row after `skip`.
util.func private @step(%rows: tensor<3x?xi32>, %state: tensor<?xi8>, %width: index, %output: i32, %skip: i32, %ops: i32)
    -> (tensor<?xi32>, index, tensor<?xi8>) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %stop = arith.constant dense<-1> : ${stop}
  %records = util.call @no_records() : () -> tensor<?x?xi32>
  %masks = util.call @no_masks() : () -> tensor<?x?xi32>
  %wanted = util.call @count_after(%rows, %skip) : (tensor<3x?xi32>, i32) -> index
  %words = arith.muli %wanted, %width : index
  %out, %taken, %after = util.call @dispatch(%rows, %stop, %records, %masks, %state, %words, %output, %skip, %one, %ops, %zero, %zero, %one)
      : (tensor<3x?xi32>, ${stop}, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?xi8>, index, i32, i32, i32, i32, i32, i32, i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>)
  util.return %out, %wanted, %after : tensor<?xi32>, index, tensor<?xi8>
}

util.func private @run_successors(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<?xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %output = arith.constant ${tokens} : i32
  %ops = arith.constant ${ops} : i32
  %out, %count, %after = util.call @step(%rows, %state, %c1, %output, %zero, %ops)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, i32, i32) -> (tensor<?xi32>, index, tensor<?xi8>)
  util.return %out, %after : tensor<?xi32>, tensor<?xi8>
}

util.func private @run_profile(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<${ops}xi64>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %ops = arith.constant ${ops} : index
  %all = arith.constant ${ops} : i32
  %words = arith.addi %ops, %ops : index
  %output = arith.constant ${ticks} : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %skip = arith.index_cast %last : index to i32
  %out, %wanted, %after = util.call @step(%rows, %state, %words, %output, %skip, %all)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, i32, i32) -> (tensor<?xi32>, index, tensor<?xi8>)
  %ticks = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<${ops}xi64>
  util.return %ticks, %after : tensor<${ops}xi64>, tensor<?xi8>
}

util.func private @run_logits(%rows: tensor<3x?xi32>, %skip: i32, %state: tensor<?xi8>)
    -> (tensor<?x${vocab}xf32>, tensor<?xi8>) {
  %vocab = arith.constant ${vocab} : index
  %output = arith.constant ${logits} : i32
  %ops = arith.constant ${ops} : i32
  %out, %wanted, %after = util.call @step(%rows, %state, %vocab, %output, %skip, %ops)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, i32, i32) -> (tensor<?xi32>, index, tensor<?xi8>)
  %words = arith.muli %wanted, %vocab : index
  %logits = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<?x${vocab}xf32>{%wanted}
  util.return %logits, %after : tensor<?x${vocab}xf32>, tensor<?xi8>
}

util.func private @run_residual(%rows: tensor<3x?xi32>, %ops: i32, %state: tensor<?xi8>) -> (tensor<?x${stream_width}xf32>, tensor<?xi8>) {
  %zero = arith.constant 0 : i32
  %width = arith.constant ${stream_width} : index
  %output = arith.constant ${residual} : i32
  %out, %wanted, %after = util.call @step(%rows, %state, %width, %output, %zero, %ops)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, i32, i32) -> (tensor<?xi32>, index, tensor<?xi8>)
  %words = arith.muli %wanted, %width : index
  %stream = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<?x${stream_width}xf32>{%wanted}
  util.return %stream, %after : tensor<?x${stream_width}xf32>, tensor<?xi8>
}

util.func private @run_hidden(%rows: tensor<3x?xi32>, %skip: i32, %state: tensor<?xi8>) -> (tensor<?x${width}xf32>, tensor<?xi8>) {
  %width = arith.constant ${width} : index
  %output = arith.constant ${hidden} : i32
  %ops = arith.constant ${ops_before_head} : i32
  %out, %wanted, %after = util.call @step(%rows, %state, %width, %output, %skip, %ops)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, i32, i32) -> (tensor<?xi32>, index, tensor<?xi8>)
  %words = arith.muli %wanted, %width : index
  %hidden = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<?x${width}xf32>{%wanted}
  util.return %hidden, %after : tensor<?x${width}xf32>, tensor<?xi8>
}

util.func private @run_choose(%rows: tensor<3x?xi32>, %skip: i32, %steps: i32, %stop: ${stop}, %records: tensor<?x?xi32>,
    %masks: tensor<?x?xi32>, %alternatives: i32, %state: tensor<?xi8>) -> (tensor<?x?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %one = arith.constant 1 : i32
  %ops = arith.constant ${ops} : i32
  %greedy = arith.constant ${tokens} : i32
  %sampled = arith.constant ${samples} : i32
  %count = util.call @count_of(%rows) : (tensor<3x?xi32>) -> index
  %wanted, %record_words, %mask_words, %words = util.call @check_choice(%count, %skip, %steps, %records, %masks, %alternatives)
      : (index, i32, i32, tensor<?x?xi32>, tensor<?x?xi32>, i32) -> (index, i32, i32, i32)
  %given = arith.addi %record_words, %mask_words : i32
  %asked = arith.addi %given, %words : i32
  %plain = arith.cmpi eq, %asked, %one : i32
  %output = arith.select %plain, %greedy, %sampled : i32
  %length = arith.index_cast %steps : i32 to index
  %width = arith.index_cast %words : i32 to index
  %tokens = arith.muli %length, %wanted : index
  %out_words = arith.muli %tokens, %width : index
  %out, %taken, %after = util.call @dispatch(%rows, %stop, %records, %masks, %state, %out_words, %output, %skip, %steps, %ops, %record_words, %mask_words, %words)
      : (tensor<3x?xi32>, ${stop}, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?xi8>, index, i32, i32, i32, i32, i32, i32, i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>)
  %chosen = flow.tensor.reshape %out : tensor<?xi32>{%out_words} -> tensor<?x?x?xi32>{%length, %wanted, %width}
  util.return %chosen, %taken, %after : tensor<?x?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

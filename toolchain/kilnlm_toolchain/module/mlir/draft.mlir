// The step functions of a model's own head, over `@dispatch`.

// Checks that there are `least` to ${draft_rows} rows, and returns their count and the vocabulary's bound.
util.func private @check_draft(%rows: tensor<3x?xi32>, %least: index, %vocabulary: i32) -> (index, i32) {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %most = arith.constant ${draft_rows} : index
  %vocab = arith.constant ${vocab} : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %enough = arith.cmpi uge, %count, %least : index
  %few = arith.cmpi ule, %count, %most : index
  %some = arith.cmpi sgt, %vocabulary, %zero : i32
  %fits = arith.andi %enough, %few : i1
  %valid = arith.andi %fits, %some : i1
  cf.assert %valid, "a draft takes at most ${draft_rows} rows, at least 2 in `speculate`, and a vocabulary of at least 1"
  %bound = arith.minsi %vocabulary, %vocab : i32
  util.return %count, %bound : index, i32
}

util.func private @run_draft(%rows: tensor<3x?xi32>, %steps: i32, %vocabulary: i32, %state: tensor<?xi8>) -> (tensor<?x?xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %most = arith.constant ${draft_rows} : i32
  %output = arith.constant ${drafts} : i32
  %stop = arith.constant dense<-1> : ${stop}
  %count, %bound = util.call @check_draft(%rows, %c1, %vocabulary) : (tensor<3x?xi32>, index, i32) -> (index, i32)
  %some = arith.cmpi sgt, %steps, %zero : i32
  %few = arith.cmpi slt, %steps, %most : i32
  %runnable = arith.andi %some, %few : i1
  cf.assert %runnable, "a draft takes at least 1 step, and fewer than ${draft_rows}"
  %length = arith.index_cast %steps : i32 to index
  %words = arith.muli %length, %count : index
  %records = util.call @no_records() : () -> tensor<?x?xi32>
  %masks = util.call @no_masks() : () -> tensor<?x?xi32>
  %out, %taken, %after = util.call @dispatch(%rows, %stop, %records, %masks, %state, %words, %output, %zero, %steps, %bound, %zero, %zero, %one)
      : (tensor<3x?xi32>, ${stop}, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?xi8>, index, i32, i32, i32, i32, i32, i32, i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>)
  %tokens = flow.tensor.reshape %out : tensor<?xi32>{%words} -> tensor<?x?xi32>{%length, %count}
  util.return %tokens, %after : tensor<?x?xi32>, tensor<?xi8>
}

util.func private @run_draft_logits(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<?x${vocab}xf32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %vocab = arith.constant ${vocab} : index
  %all = arith.constant ${vocab} : i32
  %output = arith.constant ${draft_logits} : i32
  %count, %bound = util.call @check_draft(%rows, %c1, %all) : (tensor<3x?xi32>, index, i32) -> (index, i32)
  %out, %wanted, %after = util.call @step(%rows, %state, %vocab, %output, %zero, %bound)
      : (tensor<3x?xi32>, tensor<?xi8>, index, i32, i32, i32) -> (tensor<?xi32>, index, tensor<?xi8>)
  %words = arith.muli %wanted, %vocab : index
  %logits = flow.tensor.bitcast %out : tensor<?xi32>{%words} -> tensor<?x${vocab}xf32>{%wanted}
  util.return %logits, %after : tensor<?x${vocab}xf32>, tensor<?xi8>
}

// The arguments are checked as those of `choose` for one row.
util.func private @run_speculate(%rows: tensor<3x?xi32>, %steps: i32, %vocabulary: i32, %stop: ${stop}, %records: tensor<?x?xi32>,
    %alternatives: i32, %state: tensor<?xi8>) -> (tensor<?x?xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i32
  %output = arith.constant ${rounds} : i32
  %count, %bound = util.call @check_draft(%rows, %c2, %vocabulary) : (tensor<3x?xi32>, index, i32) -> (index, i32)
  %masks = util.call @no_masks() : () -> tensor<?x?xi32>
  %wanted, %record_words, %mask_words, %words = util.call @check_choice(%c1, %zero, %steps, %records, %masks, %alternatives)
      : (index, i32, i32, tensor<?x?xi32>, tensor<?x?xi32>, i32) -> (index, i32, i32, i32)
  %length = arith.index_cast %steps : i32 to index
  %lines = arith.addi %length, %c1 : index
  %width = arith.index_cast %words : i32 to index
  %out_words = arith.muli %lines, %width : index
  %out, %taken, %after = util.call @dispatch(%rows, %stop, %records, %masks, %state, %out_words, %output, %zero, %steps, %bound, %record_words, %zero, %words)
      : (tensor<3x?xi32>, ${stop}, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?xi8>, index, i32, i32, i32, i32, i32, i32, i32) -> (tensor<?xi32>, tensor<1xi32>, tensor<?xi8>)
  %chosen = flow.tensor.reshape %out : tensor<?xi32>{%out_words} -> tensor<?x?xi32>{%lines, %width}
  util.return %chosen, %after : tensor<?x?xi32>, tensor<?xi8>
}

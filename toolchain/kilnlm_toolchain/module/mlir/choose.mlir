// What every `choose` checks, and its special cases.

// Returns the rows that get a token, the words of a record and of a mask (0 if there are none), and those of a token.
util.func private @check_choice(%count: index, %skip: i32, %steps: i32, %records: tensor<?x?xi32>, %masks: tensor<?x?xi32>, %alternatives: i32)
    -> (index, i32, i32, i32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %batch = arith.constant ${batch} : index
  %context = arith.constant ${context} : i32
  %fields = arith.constant ${record_fields} : index
  %full_mask = arith.constant ${mask_words} : index
  %most = arith.constant ${most} : i32
  %first = arith.index_castui %skip : i32 to index
  %wanted = arith.subi %count, %first : index
  %last = arith.subi %wanted, %c1 : index
  %some = arith.cmpi ult, %last, %batch : index
  cf.assert %some, "a call chooses the tokens of 1 to ${batch} rows"
  %longest = arith.cmpi eq, %skip, %zero : i32
  %limit = arith.select %longest, %context, %one : i32
  %later = arith.subi %steps, %one : i32
  %runnable = arith.cmpi ult, %later, %limit : i32
  cf.assert %runnable, "a call takes 1 to ${context} steps, and just one if it skips rows"
  %listable = arith.cmpi sle, %alternatives, %most : i32
  cf.assert %listable, "a token has at most ${most} alternatives"

  %record_lines = tensor.dim %records, %c0 : tensor<?x?xi32>
  %record_width = tensor.dim %records, %c1 : tensor<?x?xi32>
  %greedy = arith.cmpi ult, %record_width, %fields : index
  %covered = arith.cmpi uge, %record_lines, %wanted : index
  %usable = arith.ori %greedy, %covered : i1
  cf.assert %usable, "each row that gets a token needs a record"
  %record_words = arith.select %greedy, %c0, %record_width : index

  %mask_lines = tensor.dim %masks, %c0 : tensor<?x?xi32>
  %mask_width = tensor.dim %masks, %c1 : tensor<?x?xi32>
  %each = arith.cmpi eq, %mask_lines, %wanted : index
  %whole = arith.cmpi eq, %mask_width, %full_mask : index
  %masked = arith.andi %each, %whole : i1
  %mask_words = arith.select %masked, %full_mask, %c0 : index

  %bare = arith.cmpi slt, %alternatives, %zero : i32
  %pairs = arith.addi %alternatives, %one : i32
  %listed = arith.addi %pairs, %pairs : i32
  %words = arith.select %bare, %one, %listed : i32
  %record_words_i32 = arith.index_cast %record_words : index to i32
  %mask_words_i32 = arith.index_cast %mask_words : index to i32
  util.return %wanted, %record_words_i32, %mask_words_i32, %words : index, i32, i32, i32
}

util.func private @no_records() -> tensor<?x?xi32> {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %none = arith.constant dense<[[0, 1]]> : tensor<1x2xi32>
  %records = flow.tensor.reshape %none : tensor<1x2xi32> -> tensor<?x?xi32>{%c1, %c2}
  util.return %records : tensor<?x?xi32>
}

// Whatever the vocabulary, this is either no mask's shape or a mask of all.
util.func private @no_masks() -> tensor<?x?xi32> {
  %c1 = arith.constant 1 : index
  %all = arith.constant dense<-1> : tensor<1x1xi32>
  %masks = flow.tensor.reshape %all : tensor<1x1xi32> -> tensor<?x?xi32>{%c1, %c1}
  util.return %masks : tensor<?x?xi32>
}

util.func private @tokens_after(%rows: tensor<3x?xi32>, %first: index, %steps: i32, %stop: ${stop}, %records: tensor<?x?xi32>, %state: tensor<?xi8>)
    -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %no_alternatives = arith.constant -1 : i32
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %wanted = arith.subi %count, %first : index
  %skip = arith.index_cast %first : index to i32
  %length = arith.index_cast %steps : i32 to index
  %masks = util.call @no_masks() : () -> tensor<?x?xi32>
  %words, %taken, %after = util.call @run_choose(%rows, %skip, %steps, %stop, %records, %masks, %no_alternatives, %state)
      : (tensor<3x?xi32>, i32, i32, ${stop}, tensor<?x?xi32>, tensor<?x?xi32>, i32, tensor<?xi8>) -> (tensor<?x?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  %tokens = flow.tensor.reshape %words : tensor<?x?x?xi32>{%length, %wanted, %c1} -> tensor<?x?xi32>{%length, %wanted}
  util.return %tokens, %taken, %after : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_sample(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %records: tensor<?x?xi32>, %state: tensor<?xi8>)
    -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %c0 = arith.constant 0 : index
  %tokens, %taken, %after = util.call @tokens_after(%rows, %c0, %steps, %stop, %records, %state)
      : (tensor<3x?xi32>, index, i32, ${stop}, tensor<?x?xi32>, tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  util.return %tokens, %taken, %after : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_decode(%rows: tensor<3x?xi32>, %steps: i32, %stop: ${stop}, %state: tensor<?xi8>)
    -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>) {
  %records = util.call @no_records() : () -> tensor<?x?xi32>
  %tokens, %taken, %after = util.call @run_sample(%rows, %steps, %stop, %records, %state)
      : (tensor<3x?xi32>, i32, ${stop}, tensor<?x?xi32>, tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  util.return %tokens, %taken, %after : tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>
}

util.func private @run_prefill(%rows: tensor<3x?xi32>, %state: tensor<?xi8>) -> (tensor<1xi32>, tensor<?xi8>) {
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %stop = arith.constant dense<-1> : ${stop}
  %count = tensor.dim %rows, %c1 : tensor<3x?xi32>
  %last = arith.subi %count, %c1 : index
  %records = util.call @no_records() : () -> tensor<?x?xi32>
  %tokens, %taken, %after = util.call @tokens_after(%rows, %last, %one, %stop, %records, %state)
      : (tensor<3x?xi32>, index, i32, ${stop}, tensor<?x?xi32>, tensor<?xi8>) -> (tensor<?x?xi32>, tensor<1xi32>, tensor<?xi8>)
  %token = flow.tensor.reshape %tokens : tensor<?x?xi32>{%c1, %c1} -> tensor<1xi32>
  util.return %token, %after : tensor<1xi32>, tensor<?xi8>
}

  hal.executable.export public @${name} ordinal(${ordinal})
      layout(#hal.pipeline.layout<constants = ${constants}, bindings = [${bindings}]>)
      count(%device: !hal.device, %x: index, %y: index) -> (index, index, index) {
    // IREE skips a dispatch only if its grid is 0 along every axis.
    %one = arith.constant 1 : index
    %least = arith.minui %x, %y : index
    %z = arith.minui %least, %one : index
    %width = arith.muli %x, %z : index
    %height = arith.muli %y, %z : index
    hal.return %width, %height, %z : index, index, index
  } <workgroup_size = [${threads} : index, 1 : index, 1 : index], workgroup_local_memory = ${shared_bytes}>

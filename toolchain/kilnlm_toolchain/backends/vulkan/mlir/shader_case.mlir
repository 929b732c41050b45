  case ${number} {
    %made = hal.executable.create device(%device : !hal.device) affinity(%any) target(@shader${number}::@spirv) : !hal.executable
    %own = hal.executable.lookup.function target(%made : !hal.executable) function(@shader${number}::@spirv::@main) : i64
    scf.yield %made, %own : !hal.executable, i64
  }

"""Stops a module from loading on a CPU that lacks its instructions, where it would end in SIGILL."""

from kilnlm_toolchain.backends.target import Target
from kilnlm_toolchain.module.mlir_text import Body

_IMPLIED = ("neon", "popcnt", "bmi", "bmi2")  # by others that IREE knows
_ALWAYS = {"x86_64": "sse3", "aarch64": "fp-armv8"}
# IREE does not know this feature. It is bit 4 of EAX from CPUID 7.1.
_AVX_VNNI = """linalg.generic {{indexing_maps = [affine_map<() -> ()>], iterator_types = []}}
    outs({blank} : tensor<i32>) {{
  ^entry(%unused: i32):
    %bit = llvm.inline_asm has_side_effects "movl $$7, %eax; movl $$1, %ecx; cpuid; andl $$16, %eax",
        "={{ax}},~{{bx}},~{{cx}},~{{dx}},~{{flags}}" : () -> i32
    linalg.yield %bit : i32
  }} -> tensor<i32>"""


def guard(target: Target) -> str:
    body = Body()
    device = body.define(f"hal.devices.get {body.constant(0)} : !hal.device")

    def has(feature: str) -> str:
        query = f'hal.device.query<{device} : !hal.device> key("hal.cpu" :: "{feature}") : i1, i1 = false'
        return body.define_all(query, 2)[1]

    can_tell = has(_ALWAYS[target.architecture])  # on some systems IREE denies every feature
    for feature in (feature for feature in target.features if feature not in _IMPLIED):
        if feature == "avxvnni":
            bit = body.define(_AVX_VNNI.format(blank=body.define("tensor.empty() : tensor<i32>")))
            bit = body.define(f"tensor.extract {bit}[] : tensor<i32>")
            fine = body.define(f"arith.cmpi ne, {bit}, {body.define('arith.constant 0 : i32')} : i32")
        else:
            fine = body.define(f"arith.cmpi uge, {has(feature)}, {can_tell} : i1")
        body.statement(f'cf.assert {fine}, "this CPU lacks {feature}, which the target {target.name} needs"')
    body.statement("util.return")
    return body.function("util.initializer")

// The nearest numbers of NVFP4's two formats.
#pragma once
#include "device.cuh"

// The nearest code, and the even one on a tie.
DEVICE u32 nearest_e2m1(float value) {
    float size = fabsf(value);
    u32 code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
               (size >= 3.5f) + (size > 5.0f);
    return code | __float_as_uint(value) >> 31 << 3;
}

DEVICE int nearest_e4m3(float size) {
    if (size < 0x1p-6f) return __float2int_rn(size * 512);
    u32 bits = __float_as_uint(size);
    return min(int((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - 120 * 8, 0x7E);
}

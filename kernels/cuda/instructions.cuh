// Every inline-assembly statement, each in one small function with a twin in plain C++.
//
// The twins of `copy_async`, `commit_copies` and `wait_for_copies` are the emulator's own, because they
// need its scheduler. Hopper's instructions have the paths for other cards as their twins.
#pragma once

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define HOPPER
#endif
#if defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define BLACKWELL
#endif

// The two 16-bit operand types. A *pair* is two such values in a word, the first one low.
enum class Half { F16, BF16 };

// A kernel may start while the one before it still runs. Until this call it may touch only weights.
DEVICE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Each of the selector's low four nibbles picks a byte, or with its top bit spreads that byte's sign.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
#ifdef EMULATED
    for (int index = 0; index < 4; index++, selector >>= 4) {
        u32 byte = (u64(high) << 32 | low) >> 8 * (selector & 7) & 0xFF;
        result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * index;
    }
#else
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#endif
    return result;
}

// Adds the products of four unsigned bytes with four SIGNED or unsigned ones.
template <bool SIGNED> DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) {
#ifdef EMULATED
    for (int index = 0; index < 4; index++, a >>= 8, b >>= 8)
        sum += u8(a) * (SIGNED ? int(static_cast<signed char>(b)) : int(u8(b)));
#else
    if (SIGNED) asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    else asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#endif
    return sum;
}

// Reads the low 16 bits.
template <Half TYPE> DEVICE float widen(u32 bits) {
    if (TYPE == Half::BF16) return __uint_as_float(bits << 16);
#ifdef EMULATED
    u32 magnitude = (bits & 0x7FFF) << 13, sign = (bits & 0x8000) << 16;
    if (magnitude >= 0x0F800000) return __uint_as_float(sign | magnitude | 0x7F800000);
    if (magnitude >= 0x00800000) return __uint_as_float(sign | (magnitude + 0x38000000));
    return __uint_as_float(sign | __float_as_uint((bits & 0x3FF) * 0x1p-24f));
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
#endif
}

template <Half TYPE> DEVICE u32 round_pair(float first, float second) {
#ifdef EMULATED
    auto narrow = [](float value) -> u32 {
        u32 bits = __float_as_uint(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
        if (value != value) return 0x7FFF;
        if (TYPE == Half::BF16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        if (magnitude < 0x38800000) return sign | __float2int_rn(fabsf(value) * 0x1p24f);
        return sign | min((magnitude - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00u);
    };
    return narrow(first) | narrow(second) << 16;
#else
    u32 pair;
    if (TYPE == Half::F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#endif
}

// `a * b + c` on pairs.
template <Half TYPE> DEVICE u32 fma_pairs(u32 a, u32 b, u32 c = 0x80008000) {
#ifdef EMULATED
    auto one = [&](int shift) {
        return fmaf(widen<TYPE>(a >> shift), widen<TYPE>(b >> shift), widen<TYPE>(c >> shift));
    };
    return round_pair<TYPE>(one(0), one(16));
#else
    u32 pair;
    if (TYPE == Half::F16) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
#endif
}

#ifndef EMULATED
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts to copy 16 bytes to shared memory, or to write zeros there if the source is not `valid`.
DEVICE void copy_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the newest PENDING.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

// Lane `8 i + r` names row `r` of matrix `i`, 16 bytes. Lane `4 q + t` gets word `t` of each one's row `q`.
DEVICE void load_matrices(u32 (&words)[4], const u8* row) {
#ifdef EMULATED
    for (int matrix = 0; matrix < 4; matrix++) {
        u64 address = __shfl_sync(~0u, u64(row), 8 * matrix + threadIdx.x % 32 / 4);
        words[matrix] = reinterpret_cast<const u32*>(address)[threadIdx.x % 4];
    }
#else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
#endif
}

// The layout that both `mma` instructions share. Lane `4 q + t` holds words `t` and `4 + t` of A's rows
// `q` (a[0], a[2]) and `q + 8` (a[1], a[3]) and of B's column `q`; its sums are those two rows at the
// columns `2 t` and `2 t + 1`. `add` is given a sum's number, a word's number, and the two words.
template <class Add> DEVICE void visit_mma_operands(const u32* a, u32 b0, u32 b1, Add add) {
    int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 1
    for (int word = 0; word < 8; word++) {
        u64 rows = word < 4 ? u64(a[1]) << 32 | a[0] : u64(a[3]) << 32 | a[2];
        rows = __shfl_sync(~0u, rows, 4 * q + word % 4);
#pragma unroll
        for (int column = 0; column < 2; column++) {
            u32 b = __shfl_sync(~0u, word < 4 ? b0 : b1, 4 * (2 * t + column) + word % 4);
            add(column, word, u32(rows), b);
            add(2 + column, word, u32(rows >> 32), b);
        }
    }
}

// Adds a 16 x 16 by 16 x 8 product to four sums.
template <Half TYPE> DEVICE void mma(float* sums, const u32* a, u32 b0, u32 b1) {
#ifdef EMULATED
    visit_mma_operands(a, b0, b1, [&](int sum, int, u32 left, u32 right) {
        sums[sum] += widen<TYPE>(left) * widen<TYPE>(right);
        sums[sum] += widen<TYPE>(left >> 16) * widen<TYPE>(right >> 16);
    });
#else
#define MMA(type)                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (TYPE == Half::F16) MMA("f16");
    else MMA("bf16");
#endif
}

// Reads the low four bits.
DEVICE float e2m1(u32 code) {
    float magnitude = 0.5f * (0xC8643210u >> 4 * (code & 7) & 15);
    return code & 8 ? -magnitude : magnitude;
}

// Reads the low byte. Placed as an F32's sign and lowest exponent bits, subnormals come out right too.
DEVICE float e4m3(u32 code) { return __uint_as_float(int(code << 24) >> 4 & 0x87F00000) * 0x1p120f; }

// Byte `j` of a scale word covers the words `2 j` and `2 j + 1`. Lanes with `t` = 0 give the scales of
// row `q` and of column `q`, and those with `t` = 1 the scales of row `q + 8`.
OUT_OF_LINE float4 fp4_products(uint4 words, u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
    u32 a[4] = {words.x, words.y, words.z, words.w};
    float sums[4] = {};
    int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    u32 rows[2] = {__shfl_sync(~0u, a_scales, 4 * q), __shfl_sync(~0u, a_scales, 4 * q + 1)};
    u32 columns[2] = {__shfl_sync(~0u, b_scales, 8 * t), __shfl_sync(~0u, b_scales, 8 * t + 4)};
    visit_mma_operands(a, b0, b1, [&](int sum, int word, u32 left, u32 right) {
        float dot = 0;
#pragma unroll 1
        for (int shift = 0; shift < 32; shift += 4) dot += e2m1(left >> shift) * e2m1(right >> shift);
        sums[sum] += dot * e4m3(rows[sum / 2] >> word / 2 * 8) * e4m3(columns[sum % 2] >> word / 2 * 8);
    });
    return {sums[0], sums[1], sums[2], sums[3]};
}

DEVICE void mma_fp4_twin(float* sums, const u32* a, u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
    float4 products = fp4_products({a[0], a[1], a[2], a[3]}, b0, b1, a_scales, b_scales);
    sums[0] += products.x, sums[1] += products.y, sums[2] += products.z, sums[3] += products.w;
}

// Adds a block-scaled 16 x 64 by 64 x 8 product to four sums.
DEVICE void mma_fp4(float* sums, const u32* a, u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
#ifdef BLACKWELL
    asm("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), "r"(b_scales));
#else
    mma_fp4_twin(sums, a, b0, b1, a_scales, b_scales);
#endif
}

#ifdef HOPPER
// A signal is a barrier in shared memory that one bulk copy at a time completes.
DEVICE void prepare_signal(u64& signal) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n\tfence.proxy.async.shared::cta;" ::"r"(
                     shared_address(&signal))
                 : "memory");
}

// One thread starts the whole copy. Unlike `copy_async`, it needs no fence before a warpgroup reads it.
DEVICE void copy_in_bulk(void* to, const void* from, int bytes, u64& signal) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n\t"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&signal))
        : "memory");
}

// `parity` is that of the number of copies that the signal has completed before.
DEVICE void wait_for_signal(u64& signal, int parity) {
    asm volatile("{\n\t.reg .pred done;\n\tAGAIN:\n\t"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n\t@!done bra AGAIN;\n\t}" ::"r"(
                     shared_address(&signal)),
                 "r"(parity)
                 : "memory");
}

DEVICE void begin_warpgroup_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_warpgroup_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wait_for_warpgroup_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across the fences and waits above.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_64(at) SUMS_16(at), SUMS_16(at + 16), SUMS_16(at + 32), SUMS_16(at + 48)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_32(type)                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type " {" FIRST_16 \
                 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"                               \
                 : SUMS_16(0)                                                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
#define WGMMA_256(type)                                                                                    \
    asm volatile(                                                                                          \
        "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" FIRST_16                         \
        ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"                 \
        ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"                 \
        ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"                 \
        ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"                 \
        ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"                 \
        ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"     \
        ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127" \
        "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 0;"                                                   \
        : SUMS_64(0), SUMS_64(64)                                                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))

// Starts what `mma` does, in each of four warps and for all TOKENS columns. B's columns are 128 bytes
// apart in shared memory, with their 16-byte chunks swizzled by the column's number.
template <Half TYPE, int TOKENS> DEVICE void warpgroup_mma(float* sums, const u32* a, const u8* b) {
    constexpr u64 SWIZZLED_128 = 1ull << 62, EIGHT_COLUMNS = 1024ull / 16 << 32, UNUSED_STRIDE = 1 << 16;
    u64 descriptor = SWIZZLED_128 | EIGHT_COLUMNS | UNUSED_STRIDE | (shared_address(b) & 0x3FFFF) / 16;
    if constexpr (TOKENS == 32 && TYPE == Half::F16) WGMMA_32("f16");
    else if constexpr (TOKENS == 32) WGMMA_32("bf16");
    else if constexpr (TYPE == Half::F16) WGMMA_256("f16");
    else WGMMA_256("bf16");
}
#endif

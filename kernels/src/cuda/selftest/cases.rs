//! The shapes that the self-test runs: ragged ones that reach every edge, and those of real models.

use denforge_formats::{Encoding, Fp4Scale, InputMark, Layout};

use super::operations::{Matrices, Operation, Steps, TOP_K};
use crate::cuda::weights::PACKED;
use crate::{Activations, DeltaShape, Gating, HeadShape, KvFormat, KvType, Pairing, STREAM_WEIGHTS, STREAMS};

const ENCODINGS: [Encoding; 9] = [
    Encoding::F32,
    Encoding::F16,
    Encoding::Bf16,
    Encoding::Q8_0,
    Encoding::Fp8 { fits_bf16: false },
    Encoding::Mxfp4,
    Encoding::NVFP4,
    Encoding::Nvfp4(Layout::TilesS),
    Encoding::Nvfp4(Layout::TilesN),
];

fn label(encoding: Encoding) -> String {
    match encoding {
        Encoding::Nvfp4(Layout::TilesS) => "nvfp4-s".to_owned(),
        Encoding::Nvfp4(Layout::TilesN) => "nvfp4-n".to_owned(),
        other => other.name().to_lowercase(),
    }
}

/// The least that an operation must move or compute.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Bytes(usize),
    Flops(usize),
}

pub struct Case {
    pub name: String,
    pub operation: Operation,
    /// Only cases that are timed have it.
    pub work: Option<Work>,
}

fn product(
    encoding: Encoding,
    activations: Activations,
    matrices: Matrices,
    tokens: usize,
    size @ [rows, columns]: [usize; 2],
) -> Case {
    let kind = match matrices {
        Matrices::One if tokens <= 4 => "matvec",
        Matrices::One => "gemm",
        Matrices::Groups(_) => "grouped",
        Matrices::Experts(..) => "experts",
    };
    let name = format!("{kind} {} {rows}x{columns}, {tokens} {activations}", label(encoding));
    let mark = InputMark::Unmarked;
    Case {
        name,
        operation: Operation::Product { encoding, activations, mark, matrices, tokens, size },
        work: None,
    }
}

/// The scale is so small that the largest inputs are clipped.
fn with_static_scale(mut case: Case) -> Case {
    if let Operation::Product { mark, .. } = &mut case.operation {
        *mark = InputMark::Fp4(Fp4Scale::Static(3e-4));
    }
    Case { name: case.name + ", static", ..case }
}

fn ragged_products() -> Vec<Case> {
    use {Activations::*, Matrices::*};
    let mut all = Vec::new();
    for encoding in ENCODINGS.into_iter().chain(PACKED) {
        // The most awkward row length from here on that the type can hold.
        let fit =
            |from: usize| (from..).find(|&columns| encoding.row_bytes(columns).is_some()).unwrap_or(from);
        let longest = if PACKED.contains(&encoding) { 1091 } else { 17413 };
        all.push(product(encoding, F32, One, 2, [37, fit(longest)]));
        all.push(product(encoding, F32, One, 9, [131, fit(131)]));
        if encoding != Encoding::F32 {
            all.push(product(encoding, Half, One, 7, [36, fit(1091)]));
            all.push(product(encoding, Half, One, 67, [45, fit(261)]));
        }
        if let Encoding::Nvfp4(_) = encoding {
            all.push(product(encoding, Fp4, One, 9, [36, fit(1091)]));
            all.push(product(encoding, Fp4, One, 67, [45, fit(261)]));
        }
        let operation = Operation::Embed { encoding, tokens: 5, size: [11, fit(131)] };
        all.push(Case { name: format!("embed {}", label(encoding)), operation, work: None });
    }
    all.extend([
        product(Encoding::NVFP4, F32, One, 1, [9001, 64]),
        product(Encoding::NVFP4, F32, One, 1100, [1030, 64]),
        product(Encoding::NVFP4, Half, One, 260, [132, 64]),
        product(Encoding::NVFP4, Fp4, Experts(40, 3), 9, [37, 128]),
        with_static_scale(product(Encoding::NVFP4, Fp4, One, 1, [37, 4160])),
        with_static_scale(product(Encoding::NVFP4, Fp4, One, 9, [37, 128])),
        product(Encoding::NVFP4, Int8, One, 3, [37, 1088]),
        product(Encoding::Q8_0, Int8, One, 9, [37, 96]),
        product(Encoding::I32, F32, One, 3, [37, 70]),
        product(Encoding::Q8_0, F32, Groups(3), 1, [20, 96]),
        product(Encoding::Q8_0, F32, Groups(3), 35, [20, 96]),
        product(Encoding::Q8_0, Half, Groups(3), 35, [20, 96]),
        product(Encoding::NVFP4, F32, Experts(7, 3), 1, [37, 128]),
        product(Encoding::NVFP4, F32, Experts(40, 3), 50, [37, 128]),
        product(Encoding::IQ2_S, Int8, Experts(7, 3), 1, [37, 256]),
        product(Encoding::Q3_K, Half, Experts(3, 2), 20, [20, 256]),
        product(Encoding::Mxfp4, Half, Experts(3, 2), 100, [20, 96]),
        product(Encoding::NVFP4, Fp4Experts, Experts(4, 2), 30, [20, 128]),
    ]);
    all
}

fn delta_rule(
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    steps: Steps,
) -> Operation {
    Operation::DeltaRule {
        shape: DeltaShape { key_heads, value_heads, key_dim, value_dim },
        by_row: false,
        steps,
    }
}

pub fn ragged() -> Vec<Case> {
    use Operation::*;
    const MIXED: Steps = (0, &[&[70, 1, 37], &[1, 1, 1], &[3, 66, 2], &[1, 1, 1]]);
    const MANY: Steps = (0, &[&[2; 35], &[1; 35]]);
    const LONG: Steps = (0, &[&[70, 19], &[66, 1]]);
    const LATE: Steps = (301, &[&[1], &[5], &[1]]);
    let packed = |heads, kv_heads, head_dim, window, kv, steps| {
        let shape = HeadShape { heads, kv_heads, head_dim };
        Attention { shape, window, kv, activations: Activations::F32, steps }
    };
    let in_half = |heads, kv_heads, head_dim, window| {
        let shape = HeadShape { heads, kv_heads, head_dim };
        Attention { shape, window, kv: KvFormat::default(), activations: Activations::Half, steps: LONG }
    };
    let attention = |heads, kv_heads, head_dim, window, steps| {
        packed(heads, kv_heads, head_dim, window, KvFormat::default(), steps)
    };
    let kv = |kind, tail, sink| KvFormat { kind, tail, sink };
    let blocks = |kv, length| Blocks {
        shape: HeadShape { heads: 4, kv_heads: 2, head_dim: 22 },
        kv,
        length,
        top_k: 17,
        steps: LONG,
    };
    let two_by_four = DeltaShape { key_heads: 2, value_heads: 4, key_dim: 37, value_dim: 35 };
    let shared =
        |heads, head_dim, ratio, top_k, steps| Shared { heads, head_dim, window: 20, ratio, top_k, steps };
    let route = |gating, biased, fixed| Route { size: [9, 45], gating, biased, fixed, groups: None };
    let groups = Some(crate::ExpertGroups { count: 5, used: 2 });
    let latent = |top_k, steps| Shared { heads: 18, head_dim: 576, window: 0, ratio: 1, top_k, steps };
    let others = [
        ("hessian", Hessian { size: [37, 131], upper_only: true, activations: Activations::F32 }),
        ("sum of products", Hessian { size: [37, 132], upper_only: false, activations: Activations::F32 }),
        ("hessian, half", Hessian { size: [137, 389], upper_only: true, activations: Activations::Half }),
        (
            "sum of products, half",
            Hessian { size: [69, 132], upper_only: false, activations: Activations::Half },
        ),
        ("copy", Copy([5, 1031])),
        ("transpose", Transpose([37, 70])),
        ("rms norm", Norm { size: [3, 4999], width: 4999, centred: false }),
        ("layer norm", Norm { size: [3, 111], width: 37, centred: true }),
        ("add", Add([3, 1031])),
        ("scale", Scale([3, 1031])),
        ("swiglu", Swiglu([3, 1031])),
        ("sigmoid gate", Gate([3, 1031], crate::Gate::Sigmoid)),
        ("gelu gate", Gate([3, 1031], crate::Gate::Gelu)),
        ("relu gate", Gate([3, 1031], crate::Gate::Relu)),
        ("linear gate", Gate([3, 1031], crate::Gate::Linear)),
        ("root gate", Gate([3, 1031], crate::Gate::RootSigmoid)),
        ("soft cap", SoftCap([3, 1031])),
        ("columns", Columns([3, 1031])),
        ("rope", Rope { size: [5, 30 * 22], head_dim: 22, pairs: 9, pairing: Pairing::Adjacent }),
        ("rope, halves", Rope { size: [5, 30 * 22], head_dim: 22, pairs: 9, pairing: Pairing::Halves }),
        ("route by softmax", route(Gating::Softmax, false, false)),
        ("route by sigmoid", route(Gating::Sigmoid, false, false)),
        ("route with a bias", route(Gating::SqrtSoftplus, true, false)),
        (
            "route in groups",
            Route { size: [9, 45], gating: Gating::Sigmoid, biased: true, fixed: false, groups },
        ),
        ("route by table", route(Gating::SqrtSoftplus, false, true)),
        ("join slots", JoinSlots([3, 1031])),
        ("biases of experts", ExpertBiases([3, 1031])),
        ("mixer of streams", Mixer([3, 1031])),
        ("sinkhorn", Sinkhorn([5, STREAM_WEIGHTS])),
        ("stream weights", Sinkhorn([5, STREAMS])),
        ("streams", Streams([3, 1031])),
        ("kld", Divergence([9, 1031])),
        ("sampling", Draw([9, 1031])),
        ("attention", attention(6, 2, 70, None, MIXED)),
        ("attention, window", attention(3, 3, 10, Some(19), MIXED)),
        ("attention, many sequences", attention(2, 1, 8, None, MANY)),
        ("attention, wide heads", attention(5, 1, 130, None, LATE)),
        ("attention, half", in_half(2, 1, 70, None)),
        ("attention, half, wide heads", in_half(1, 1, 130, Some(75))),
        ("attention, k8v4", packed(6, 2, 72, None, kv(KvType::K8V4, 9, 3), MIXED)),
        ("attention, nvfp4, window", packed(1, 1, 128, Some(19), kv(KvType::Nvfp4, 0, 0), MIXED)),
        ("attention, f16, many sequences", packed(2, 1, 7, None, kv(KvType::F16, 1, 1), MANY)),
        ("attention, k8v8, wide heads", packed(2, 1, 192, Some(290), kv(KvType::K8V8, 70, 20), LATE)),
        ("attention, nvfp4, wide heads", packed(2, 1, 160, None, kv(KvType::Nvfp4, 5, 2), MIXED)),
        ("attention, blocks", blocks(KvFormat::default(), 4)),
        ("attention, k8v8, blocks", blocks(kv(KvType::K8V8, 9, 3), 3)),
        ("shared attention", shared(3, 22, 0, None, MIXED)),
        ("shared attention, entries", shared(5, 140, 4, None, LATE)),
        ("shared attention, selected", shared(3, 22, 4, Some(7), MIXED)),
        ("shared attention, many heads", shared(35, 512, 4, Some(60), LATE)),
        ("latent attention", latent(None, (70, &[&[3], &[1]]))),
        ("latent attention, selected", latent(Some(7), (5, &[&[3, 1], &[1, 2]]))),
        ("stored entries", Store { width: 70, ratio: 2, steps: MIXED }),
        ("convolution", Convolve { channels: 45, steps: MIXED }),
        ("scan", Scan { heads: 4, head_dim: 35, groups: 2, state_size: 19, steps: MIXED }),
        ("scan, large state", Scan { heads: 1, head_dim: 5, groups: 1, state_size: 131, steps: MANY }),
        ("delta rule", delta_rule(2, 4, 19, 35, MIXED)),
        ("delta rule, large state", delta_rule(1, 1, 128, 83, MANY)),
        ("delta rule, decay by row", DeltaRule { shape: two_by_four, by_row: true, steps: LONG }),
        (
            "compressor, mean",
            Compress { head_dim: 22, ratio: 3, overlaps: false, is_mean: true, steps: LONG },
        ),
        ("compressor", Compress { head_dim: 22, ratio: 13, overlaps: false, is_mean: false, steps: MIXED }),
        (
            "compressor, overlapping",
            Compress { head_dim: 300, ratio: 4, overlaps: true, is_mean: false, steps: MIXED },
        ),
        ("indexer", Index { heads: 3, head_dim: 10, top_k: 7, run: None, steps: MIXED }),
        ("indexer, candidates", Index { heads: 3, head_dim: 10, top_k: 5, run: Some(3), steps: LATE }),
        (
            "indexer, many entries",
            Index { heads: 67, head_dim: 70, top_k: 270, run: None, steps: (2801, &[&[2], &[1]]) },
        ),
    ];
    let others = others.map(|(name, operation)| Case { name: name.to_owned(), operation, work: None });
    ragged_products().into_iter().chain(others).collect()
}

/// The sizes are those of an 8B Llama, a 2.7B Mamba-2, a 9B Qwen3.5 and DeepSeek V4 Flash, for one token or one piece of a prompt.
pub fn timed(with_fp4: bool) -> Vec<Case> {
    use {Activations::*, Matrices::*, Operation::*, Work::*};
    const TOKENS: usize = 512;
    const PROMPT: Steps = (0, &[&[TOKENS]]);
    let bytes =
        |encoding: Encoding, [rows, columns]: [usize; 2]| rows * encoding.row_bytes(columns).unwrap_or(0);
    let mut all = Vec::new();
    let mut push = |case, work| all.push(Case { work: Some(work), ..case });
    for size @ [rows, columns] in [[4096, 14336], [14336, 4096]] {
        let flops = Flops(2 * TOKENS * rows * columns);
        for &encoding in ENCODINGS[..8].iter().chain(&PACKED) {
            push(product(encoding, F32, One, 1, size), Bytes(bytes(encoding, size)));
        }
        for &encoding in ENCODINGS[1..8].iter().chain(&PACKED) {
            push(product(encoding, Half, One, TOKENS, size), flops);
        }
        push(product(Encoding::Bf16, F32, One, TOKENS, size), flops);
        for &encoding in ENCODINGS[6..8].iter().filter(|_| with_fp4) {
            push(product(encoding, Fp4, One, TOKENS, size), flops);
        }
    }
    let mxfp4 = Encoding::Mxfp4;
    let expert = [2048, 4096];
    push(product(mxfp4, F32, Experts(8, TOP_K), 1, expert), Bytes(2 * TOP_K * bytes(mxfp4, expert)));
    push(product(mxfp4, Half, Experts(16, 2), 128, expert), Flops(2 * 2 * 2 * 128 * 2048 * 4096));

    // Larger than any card's cache.
    let size @ [rows, width] = [8192, 4096];
    let passes = |count: usize| Bytes(4 * count * rows * width);
    let shape = HeadShape { heads: 32, kv_heads: 8, head_dim: 128 };
    let causal = TOKENS * (TOKENS + 1) / 2;
    let shared = |steps| Shared { heads: 64, head_dim: 512, window: 128, ratio: 4, top_k: Some(512), steps };
    let attention = |kind, steps| Attention {
        shape,
        window: None,
        kv: KvFormat { kind, ..KvFormat::default() },
        activations: F32,
        steps,
    };
    let in_half =
        Attention { shape, window: None, kv: KvFormat::default(), activations: Half, steps: PROMPT };
    let scan = |steps| Scan { heads: 80, head_dim: 64, groups: 1, state_size: 128, steps };
    let index = |steps| Index { heads: 64, head_dim: 128, top_k: 512, run: None, steps };
    let others = [
        ("embed", Embed { encoding: Encoding::Bf16, tokens: rows, size: [1024, width] }, passes(2)),
        (
            "hessian",
            Hessian { size: [4096, width], upper_only: false, activations: Activations::Half },
            Flops(3 * 4096 * width * width),
        ),
        ("copy", Copy(size), passes(2)),
        ("transpose", Transpose(size), passes(2)),
        ("rms norm", Norm { size, width, centred: false }, passes(2)),
        ("add", Add(size), passes(5)),
        ("scale", Scale(size), passes(2)),
        ("swiglu", Swiglu(size), passes(3)),
        ("gelu gate", Gate(size, crate::Gate::Gelu), passes(5)),
        ("rope", Rope { size, head_dim: 128, pairs: 64, pairing: Pairing::Adjacent }, passes(2)),
        (
            "route",
            Route {
                size: [rows, 256],
                gating: Gating::SqrtSoftplus,
                biased: true,
                fixed: false,
                groups: None,
            },
            Bytes(4 * rows * 256),
        ),
        ("join slots", JoinSlots([rows / 4, width]), Bytes((TOP_K + 1) * rows * width)),
        ("sinkhorn", Sinkhorn([rows, STREAM_WEIGHTS]), Bytes(8 * rows * STREAM_WEIGHTS)),
        ("streams", Streams([rows / 4, width]), Bytes((3 * STREAMS + 2) * rows * width)),
        ("kld", Divergence([256, 131_072]), passes(2)),
        ("attention, prefill", attention(KvType::F32, PROMPT), Flops(4 * causal * width)),
        ("attention, decode", attention(KvType::F32, (2047, &[&[1]])), Bytes(2048 * 8 * 1024)),
        ("attention, half, prefill", in_half, Flops(4 * causal * width)),
        ("attention, nvfp4, prefill", attention(KvType::Nvfp4, PROMPT), Flops(4 * causal * width)),
        ("attention, nvfp4, decode", attention(KvType::Nvfp4, (2047, &[&[1]])), Bytes(2048 * 8 * 148)),
        ("shared attention, prefill", shared((4096, &[&[128]])), Flops(4 * 128 * 640 * 64 * 512)),
        ("shared attention, decode", shared((4096, &[&[1]])), Flops(4 * 640 * 64 * 512)),
        ("convolution", Convolve { channels: 5376, steps: PROMPT }, Bytes(8 * TOKENS * 5376)),
        ("scan, prefill", scan(PROMPT), Flops(5 * TOKENS * 80 * 64 * 128)),
        ("scan, decode", scan((0, &[&[1]])), Bytes(8 * 80 * 64 * 128)),
        ("delta rule, prefill", delta_rule(16, 32, 128, 128, PROMPT), Flops(7 * TOKENS * 32 * 128 * 128)),
        ("delta rule, decode", delta_rule(16, 32, 128, 128, (0, &[&[1]])), Bytes(8 * 32 * 128 * 128)),
        (
            "compressor",
            Compress { head_dim: 512, ratio: 4, overlaps: true, is_mean: false, steps: PROMPT },
            Bytes(8 * TOKENS * 1024),
        ),
        ("indexer, prefill", index((32768, &[&[128]])), Flops(2 * 128 * 8192 * 64 * 128)),
        ("indexer, decode", index((32768, &[&[1]])), Flops(2 * 8192 * 64 * 128)),
    ];
    for (name, operation, work) in others {
        all.push(Case { name: name.to_owned(), operation, work: Some(work) });
    }
    all
}

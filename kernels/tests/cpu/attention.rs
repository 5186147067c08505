//! Attention and its caches.

use denforge_kernels::{
    Activations, Backend, Batch, Cpu, HeadShape, Isa, KvFormat, KvType, Placement, Softmax,
};
use fastrand::Rng;

use crate::{assert_close, dot, each_cpu, values};

/// `seen` gives the keys and the values from which a token reads a position.
fn plain_attention<'a>(
    shape: HeadShape,
    window: usize,
    sinks: &[f32],
    q: &[f32],
    seen: impl Fn(usize, usize) -> [&'a Vec<f32>; 2],
) -> Vec<f64> {
    let size = shape.head_dim;
    let mut out = vec![0.0; q.len()];
    for (index, (query, out)) in q.chunks(size).zip(out.chunks_mut(size)).enumerate() {
        let token = index / shape.heads;
        let kv_head = index % shape.heads / (shape.heads / shape.kv_heads);
        let mut total = sinks.get(index % shape.heads).map_or(0.0, |&sink| f64::from(sink).exp());
        for position in (token + 1).saturating_sub(window)..=token {
            let first = (position * shape.kv_heads + kv_head) * size;
            let [key, value] = seen(token, position).map(|all| &all[first..][..size]);
            let weight = (1.5 * dot(query, key)).exp();
            out.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
            total += weight;
        }
        out.iter_mut().for_each(|sum| *sum /= total);
    }
    out
}

#[test]
fn attention_is_causal_across_windows_pages_spans_and_sequences() {
    let random = &mut Rng::with_seed(3);
    for (heads, kv_heads, head_dim, window, has_sinks) in [
        (3, 1, 64, None, false),
        (2, 2, 80, None, false),
        (14, 2, 6, None, false),
        (2, 1, 16, Some(1), false),
        (3, 3, 8, Some(64), false),
        (1, 1, 8, Some(130), false),
        (6, 2, 16, None, true),
        (4, 2, 8, Some(20), true),
    ] {
        let shape = HeadShape { heads, kv_heads, head_dim };
        let widths = [heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
        let sinks: Vec<f32> =
            values(random, heads).iter().map(|sink| 8.0 * sink).filter(|_| has_sinks).collect();
        // What two sequences are fed in each call.
        let calls = [[70, 1], [1, 63], [500, 1], [1, 2]];
        let sequences = [572, 67].map(|length| widths.map(|width| values(random, length * width)));
        let expected = sequences
            .each_ref()
            .map(|[q, k, v]| plain_attention(shape, window.unwrap_or(usize::MAX), &sinks, q, |_, _| [k, v]));
        for (isa, cpu) in each_cpu(Activations::F32) {
            let mut caches = [0, 600].map(|planned| cpu.kv_cache(shape, window, planned).unwrap());
            let sinks = has_sinks.then(|| cpu.upload(&sinks, heads).unwrap());
            let softmax = Softmax { sinks: sinks.as_ref(), ..Softmax::plain(1.5) };
            let mut fed = [0, 0];
            for counts in calls {
                let rows = |sequence: usize, width: usize| {
                    fed[sequence] * width..(fed[sequence] + counts[sequence]) * width
                };
                let qkv = [0, 1, 2].map(|part| {
                    let joined = [0, 1]
                        .map(|sequence| &sequences[sequence][part][rows(sequence, widths[part])])
                        .concat();
                    cpu.upload(&joined, widths[part]).unwrap()
                });
                let mut batch = Batch::default();
                (0..2).for_each(|sequence| batch.push(&vec![0; counts[sequence]], fed[sequence]));
                let found = cpu.attention(qkv.each_ref(), &softmax, &batch, &mut caches.each_mut());
                let wanted = [0, 1].map(|sequence| &expected[sequence][rows(sequence, widths[0])]).concat();
                assert_close(&found.unwrap(), &wanted, 1e-5, &format!("{isa} {shape:?} {counts:?}"));
                fed = [fed[0] + counts[0], fed[1] + counts[1]];
            }
        }
    }
}

const PACKED: [KvType; 4] = [KvType::F16, KvType::K8V8, KvType::K8V4, KvType::Nvfp4];

fn with_kv(cpu: &Cpu, kv: KvFormat) -> Cpu {
    cpu.with_placement(Placement { kv, ..Placement::default() })
}

/// One sequence's outputs, fed `together` tokens at a time, and the packed entries that it read.
fn attend(
    cpu: &Cpu,
    shape: HeadShape,
    window: Option<usize>,
    qkv: &[Vec<f32>; 3],
    together: usize,
) -> (Vec<f32>, u64) {
    let widths = [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| heads * shape.head_dim);
    let length = qkv[0].len() / widths[0];
    let before = cpu.usage().unwrap().packed_entries_read;
    let mut cache = cpu.kv_cache(shape, window, length / 3).unwrap();
    let mut out = Vec::new();
    for start in (0..length).step_by(together) {
        let end = length.min(start + together);
        let mut batch = Batch::default();
        batch.push(&vec![0; end - start], start);
        let rows = [0, 1, 2].map(|part| {
            cpu.upload(&qkv[part][start * widths[part]..end * widths[part]], widths[part]).unwrap()
        });
        out.extend_from_slice(
            &cpu.attention(rows.each_ref(), &Softmax::plain(1.5), &batch, &mut [&mut cache]).unwrap(),
        );
    }
    (out, cpu.usage().unwrap().packed_entries_read - before)
}

/// The expected sums take rounded entries at those positions and at no others.
#[test]
fn each_position_reads_packed_entries_between_its_sink_and_its_tail_however_it_is_batched() {
    let random = &mut Rng::with_seed(5);
    for case in 0..16 {
        let kv_heads = random.usize(1..3);
        let head_dim = [64, 24, 7, 96, 128][case % 5];
        let shape = HeadShape { heads: kv_heads * random.usize(1..4), kv_heads, head_dim };
        let [tail, sink] = [[0, 1, 64, 130], [0, 3, 64, 70]].map(|sizes| sizes[random.usize(..4)]);
        let window = random.bool().then(|| tail + random.usize(1..200));
        let length = if case % 3 == 0 { 600 } else { 230 };
        let kv = KvFormat { kind: PACKED[case % 4], tail, sink };
        let mut qkv =
            [shape.heads, kv_heads, kv_heads].map(|heads| values(random, length * heads * head_dim));
        qkv[0].iter_mut().for_each(|query| *query /= (head_dim as f32).sqrt());

        let reach = window.unwrap_or(usize::MAX);
        let is_packed =
            |token: usize, position: usize| position >= sink && (tail..reach).contains(&(token - position));
        // With a window of one and no tail, attention returns each value as the cache has rounded it.
        let rounded = |kind, x: &Vec<f32>| {
            let cpu = with_kv(&Cpu::new(Isa::best(), Activations::F32), KvFormat { kind, tail: 0, sink: 0 });
            let shape = HeadShape { heads: kv_heads, ..shape };
            attend(&cpu, shape, Some(1), &[x, x, x].map(Vec::clone), length).0
        };
        let [q, k, v] = &qkv;
        let packed_k = rounded(if kv.kind == KvType::K8V4 { KvType::K8V8 } else { kv.kind }, k);
        let packed_v = rounded(kv.kind, v);
        let seen = |token, at| if is_packed(token, at) { [&packed_k, &packed_v] } else { [k, v] };
        let expected = plain_attention(shape, reach, &[], q, seen);
        let pairs: usize =
            (0..length).map(|token| (0..=token).filter(|&at| is_packed(token, at)).count()).sum();
        for (isa, cpu) in each_cpu(Activations::F32) {
            let cpu = with_kv(&cpu, kv);
            let what = format!("{isa} {shape:?} {kv:?} {window:?}");
            let whole = attend(&cpu, shape, window, &qkv, length);
            assert_close(&whole.0, &expected, 1e-5, &what);
            assert_eq!(whole.1, 2 * (kv_heads * pairs) as u64, "{what}");
            for together in [1, 37] {
                assert!(attend(&cpu, shape, window, &qkv, together) == whole, "{what}, {together} at a time");
            }
        }
    }
}

/// With a window of one, a token's output is its own value as the cache has it.
#[test]
fn packed_values_keep_their_precision_at_any_size_and_with_a_strong_channel() {
    let random = &mut Rng::with_seed(6);
    let shape = HeadShape { heads: 1, kv_heads: 1, head_dim: 64 };
    for (kind, limit) in PACKED.into_iter().zip([3e-4, 7e-3, 0.1, 0.1]) {
        let sizes = if kind == KvType::F16 { [1e-2, 1.0, 1e3] } else { [1e-20, 1.0, 1e20] };
        for (size, (isa, cpu)) in
            sizes.into_iter().flat_map(|size| each_cpu(Activations::F32).map(move |cpu| (size, cpu)))
        {
            let mut v: Vec<f32> = values(random, 50 * 64).iter().map(|value| size * value).collect();
            v.iter_mut().step_by(128).for_each(|value| *value *= 30.0);
            v[64..128].fill(0.0);
            let cpu = with_kv(&cpu, KvFormat { kind, ..KvFormat::default() });
            let mut qkv = [vec![0.0; v.len()], v.clone(), v];
            let found = attend(&cpu, shape, Some(1), &qkv, 50).0;
            let gaps: Vec<f32> = found.iter().zip(&qkv[2]).map(|(found, value)| found - value).collect();
            let error = (dot(&gaps, &gaps) / dot(&qkv[2], &qkv[2])).sqrt();
            assert!((limit / 4.0..limit).contains(&error), "{isa} {kind} {size}: {error}");
            assert_eq!(found[64..128], [0.0; 64]);
            qkv[2][5] = f32::NAN;
            assert!(attend(&cpu, shape, Some(1), &qkv, 1).0[5].is_nan(), "{isa} {kind}");
        }
    }
}

#[test]
fn records_have_the_documented_sizes() {
    assert_eq!(KvType::ALL.map(|kind| kind.bits(64)), [32.0, 16.0, 8.5, 6.75, 4.75]);
    assert_eq!(KvType::ALL.map(|kind| kind.bits(128)), [32.0, 16.0, 8.5, 6.625, 4.625]);
}

#[test]
fn a_plan_takes_memory_only_as_it_is_used() {
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    // Sixteen gigabytes.
    let mut x = cpu.reserved(1 << 22, 1024).unwrap();
    assert_eq!(cpu.resident_bytes(&x), 0);
    for rows in [1, 3000, 9000] {
        cpu.grow(&mut x, rows).unwrap();
        assert_eq!((x[0], x[x.len() - 1]), (f32::from(rows > 1), 0.0));
        x.fill(1.0);
        // The system may use pages of 2 MiB.
        assert!((4096 * rows..=4096 * rows + (4 << 20)).contains(&cpu.resident_bytes(&x)), "{rows}");
    }
}

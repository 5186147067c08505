//! Seeded mutations of each container: no panic, and no allocation out of proportion to the file.
//! `DENFORGE_FUZZ_RUNS` and `DENFORGE_FUZZ_SEED` make a longer or another run.

mod samples;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use denforge_formats::differential::{Changes, resolve};
use denforge_formats::{Container, ContainerKind, Metadata, Source, Tensor, Value, ValueType};
use fastrand::Rng;
use samples::{random_tensors, write};

/// The samples have under 100 kB.
const MAX_HELD_BYTES: usize = 8 << 20;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn metadata() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "qwen35");
    metadata.set("general.alignment", 32_u32);
    metadata.set("qwen35.block_count", 12_u32);
    metadata.set("qwen35.attention.head_count", 2_u32);
    metadata.set("number", 0.5_f32);
    metadata.set("texts", Value::array(ValueType::String, ["a", "bc", ""]));
    metadata.set("nested", Value::array(ValueType::Array, [Value::array(ValueType::I32, [1, 2])]));
    metadata
}

/// Most changes fall on bytes of the header that are in use, or next to them.
fn mutate(file: &[u8], used: &[usize], random: &mut Rng) -> Vec<u8> {
    let mut bytes = file.to_vec();
    for _ in 0..random.usize(1..4) {
        let near = used[random.usize(..used.len())] + random.usize(..8);
        let at = if random.u8(..10) == 0 { random.usize(..bytes.len()) } else { near.min(bytes.len() - 1) };
        let width = [4, 8][random.usize(..2)].min(bytes.len() - at);
        let edge = (1_u64 << random.u32(..64)).wrapping_sub(random.u64(..3));
        match random.u8(..16) {
            0..4 => bytes[at] ^= 1 << random.u8(..8),
            4..7 => bytes[at] = random.u8(..),
            7..11 => bytes[at..][..width].copy_from_slice(&edge.to_le_bytes()[..width]),
            11 => bytes[at..][..width].fill([0, 0xFF][random.usize(..2)]),
            12 => {
                let from = used[random.usize(..used.len())].min(bytes.len() - width);
                bytes.copy_within(from..from + width, at);
            }
            13 => bytes.insert(at, random.u8(..)),
            14 if at > 0 => drop(bytes.remove(at)),
            _ => bytes.truncate(at + 1),
        }
    }
    bytes
}

fn fuzz(name: &str, file: &[u8], open: impl Fn(Vec<u8>) -> denforge_formats::Result<Container>) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let runs = setting("DENFORGE_FUZZ_RUNS", 100_000);
    let mut random = Rng::with_seed(setting("DENFORGE_FUZZ_SEED", 1));
    let data: usize =
        Container::parse(file.to_vec()).unwrap().tensors.values().map(|tensor| tensor.data().len()).sum();
    let used: Vec<usize> = (0..file.len() - data).filter(|&at| file[at] != 0).collect();
    let mut opened = 0;
    for run in 0..runs {
        if let Ok(container) = open(mutate(file, &used, &mut random)) {
            opened += 1;
            container.check();
            let decodable = container.tensors.values().filter(|tensor| tensor.encoding().is_decodable());
            decodable
                .for_each(|tensor| tensor.decode_rows(tensor.rows() - 1, &mut vec![0.0; tensor.columns()]));
        }
        assert!(PEAK.load(Relaxed) < MAX_HELD_BYTES, "{name}: run {run} held {PEAK:?} bytes");
    }
    assert!(opened > runs / 50 && opened < runs - runs / 50, "{name}: {opened} of {runs} opened");
}

fn differential(parent: &Container) -> Vec<u8> {
    let mut tensors = random_tensors(1);
    for (_, tensor) in tensors.iter_mut().step_by(2) {
        let mut data = tensor.data().to_vec();
        data[9] ^= 1;
        let changed = Tensor::new(tensor.encoding(), tensor.shape().to_vec(), data).unwrap();
        *tensor = changed.with_scales(tensor.scales().to_vec()).unwrap();
    }
    let new = Container::parse(write(ContainerKind::Gguf, &metadata(), &tensors)).unwrap();
    let changes = Changes::between(parent, &new, |_| ());
    let contents = changes.differential("parent.gguf", &[]).unwrap();
    let stored =
        contents.tensors().into_iter().map(|info| (info.name.clone(), contents.tensor(&info.name).unwrap()));
    let file = write(ContainerKind::Den, &contents.metadata, &stored.collect::<Vec<_>>());
    let whole = resolve(&Container::parse(file.clone()).unwrap(), parent).unwrap();
    assert!(whole.check().is_empty() && Changes::between(&whole, &new, |_| ()).tensors.is_empty());
    file
}

#[test]
fn mutated_files_are_opened_or_refused_cheaply() {
    let [gguf, den] =
        [ContainerKind::Gguf, ContainerKind::Den].map(|kind| write(kind, &metadata(), &random_tensors(1)));
    let mut bare = den.clone();
    bare[512..520].fill(0);
    let parent = Container::parse(gguf.clone()).unwrap();
    let patch = differential(&parent);
    // One thread saves the hand-overs that each small check would cost.
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        fuzz("GGUF", &gguf, Container::parse);
        fuzz(".den", &den, Container::parse);
        fuzz("bare .den", &bare, Container::parse);
        fuzz("differential", &patch, |bytes| resolve(&Container::parse(bytes)?, &parent));
    });
}

//! A scratch folder with a small random Llama in it, and a way to run denforge there.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use half::bf16;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

pub const VOCABULARY: usize = 320;
/// Flags that keep the gate short.
pub const QUICK: &str = "--ctx 64 --windows 8";

pub type Weights = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn weights(width: usize) -> Weights {
    let mut shapes = vec![
        ("model.embed_tokens".to_owned(), vec![VOCABULARY, width]),
        ("model.norm".to_owned(), vec![width]),
    ];
    shapes.push(("lm_head".to_owned(), vec![VOCABULARY, width]));
    for layer in 0..2 {
        let block = [
            ("input_layernorm", vec![width]),
            ("self_attn.q_proj", vec![128, width]),
            ("self_attn.k_proj", vec![64, width]),
            ("self_attn.v_proj", vec![64, width]),
            ("self_attn.o_proj", vec![width, 128]),
            ("post_attention_layernorm", vec![width]),
            ("mlp.gate_proj", vec![320, width]),
            ("mlp.up_proj", vec![320, width]),
            ("mlp.down_proj", vec![width, 320]),
        ];
        shapes.extend(block.map(|(stem, shape)| (format!("model.layers.{layer}.{stem}"), shape)));
    }
    let mut random = fastrand::Rng::with_seed(7);
    let fill = |(stem, shape): (String, Vec<usize>)| {
        let (mean, spread) = if shape.len() == 1 { (0.5, 0.15) } else { (0.0, (shape[1] as f32).powf(-0.5)) };
        let spread = if stem.contains("layers") { spread } else { 2.0 * spread };
        // A few strong channels, as trained models have, give calibration something to find.
        let strength = |index: usize| if index.is_multiple_of(16) { 6.0 } else { 1.0 };
        let draw = |index| {
            mean * strength(index) + spread * 2.0 * (random.f32() + random.f32() + random.f32() - 1.5)
        };
        let values = (0..shape.iter().product()).map(draw).collect();
        (format!("{stem}.weight"), (shape, values))
    };
    shapes.into_iter().map(fill).collect()
}

fn tokenizer() -> Value {
    let printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let letters =
        (0..256).filter(printable).chain(256..256 + 68).filter_map(char::from_u32).map(String::from);
    let merges = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e"];
    let tokens = ["<|end|>".to_owned(), "<|user|>".to_owned()]
        .into_iter()
        .chain(letters)
        .chain(merges.map(|merge| merge.replace(' ', "")));
    let added = |id, content| json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    json!({
        "version": "1.0",
        "added_tokens": [added(0, "<|end|>"), added(1, "<|user|>")],
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true },
        "model": { "type": "BPE", "vocab": tokens.zip(0..).collect::<BTreeMap<String, u32>>(), "merges": merges },
    })
}

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// The checkpoint is in the folder `tiny`.
    pub fn new() -> Self {
        Self::with_width(128)
    }

    pub fn with_width(width: usize) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.path("tiny")).unwrap();
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "hidden_size": width, "intermediate_size": 320, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": VOCABULARY,
            "max_position_embeddings": 1024, "rope_theta": 12345.0,
        });
        let settings = json!({ "eos_token": "<|end|>", "chat_template": "<|user|>{{ messages[0].content }}{{ eos_token }}" });
        for (name, json) in [("config", config), ("tokenizer", tokenizer()), ("tokenizer_config", settings)] {
            scratch.write(&format!("tiny/{name}.json"), json.to_string());
        }
        scratch.save("tiny/model.safetensors", &weights(width));
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        self.read(name).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn save(&self, name: &str, weights: &Weights) {
        let encode = |values: &[f32]| {
            values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect::<Vec<u8>>()
        };
        let data: Vec<_> = weights.values().map(|(_, values)| encode(values)).collect();
        let views = weights.iter().zip(&data).map(|((name, (shape, _)), data)| {
            (name, TensorView::new(Dtype::BF16, shape.clone(), data).unwrap())
        });
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    pub fn edit_weights(&self, edit: impl FnOnce(&mut Weights)) {
        let mut weights = weights(128);
        edit(&mut weights);
        self.save("tiny/model.safetensors", &weights);
    }

    pub fn remove_stop_tokens(&self) {
        self.write("tiny/tokenizer_config.json", "{}");
        // As in llama.cpp, this name alone would end an answer.
        let tokenizer = String::from_utf8(self.read("tiny/tokenizer.json")).unwrap();
        self.write("tiny/tokenizer.json", tokenizer.replace("<|end|>", "<|mark|>"));
    }

    /// Spreads the weights over three files with an index.
    pub fn shard(&self) {
        fs::remove_file(self.path("tiny/model.safetensors")).unwrap();
        let mut map = BTreeMap::new();
        for shard in 0..3 {
            let part = weights(128).into_iter().skip(shard).step_by(3).collect();
            let file = format!("part-{shard}.safetensors");
            self.save(&format!("tiny/{file}"), &part);
            map.extend(part.into_keys().map(|name| (name, file.clone())));
        }
        self.write("tiny/model.safetensors.index.json", json!({ "weight_map": map }).to_string());
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_slice(&self.read(name)).unwrap();
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// What lies in the scratch folder itself, hidden files included.
    pub fn files(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Words are split at spaces. Cards are hidden and the hub is off, unless a test says otherwise.
    pub fn command(&self, line: &str) -> Command {
        // Tests that were built on another machine are told where the program is.
        let program = std::env::var_os("DENFORGE_UNDER_TEST");
        let mut command = Command::new(program.unwrap_or(env!("CARGO_BIN_EXE_denforge-under-test").into()));
        command.args(line.split(' ')).current_dir(self.0.path());
        command
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hf"))
            .env_remove("HF_HUB_CACHE")
            .env_remove("DEN_NVFP4_KV_TAIL")
            .env_remove("HF_TOKEN");
        command
    }

    /// As [`Self::command`], under the shell's `ulimit` with these arguments.
    #[cfg(unix)]
    pub fn limited(&self, limit: &str, line: &str) -> Command {
        let inner = self.command(line);
        let mut shell = Command::new("bash");
        shell
            .args(["-c", &format!("ulimit {limit} && exec \"$@\""), "-"])
            .arg(inner.get_program())
            .args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell.current_dir(self.0.path());
        shell
    }

    /// Flips a bit of the byte that lies this far before a file's end.
    pub fn flip(&self, name: &str, from_end: usize) {
        let mut bytes = self.read(name);
        let at = bytes.len() - from_end;
        bytes[at] ^= 1;
        self.write(name, bytes);
    }

    #[track_caller]
    pub fn assert_same(&self, found: &str, expected: &str) {
        assert!(self.read(found) == self.read(expected), "{found} differs from {expected}");
    }

    #[track_caller]
    pub fn run(&self, line: &str, code: i32) -> Output {
        Output::of(&mut self.command(line), code)
    }

    #[track_caller]
    pub fn json(&self, line: &str, code: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"), code).stdout).unwrap()
    }
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn of(command: &mut Command, code: i32) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(code), "{command:?}\n{stdout}{stderr}");
        Self { stdout, stderr }
    }

    #[track_caller]
    pub fn says(&self, parts: &[&str]) -> &Self {
        for part in parts {
            assert!(
                self.stdout.contains(part) || self.stderr.contains(part),
                "{part:?} is not in\n{}{}",
                self.stdout,
                self.stderr
            );
        }
        self
    }
}

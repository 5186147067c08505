//! GGUF's little-endian serialisation of numbers, strings and metadata, which `.den`'s extension shares.

use crate::{Context, Metadata, Result, Value, ValueType, bail, ensure, invalid};

const MAX_NESTING: usize = 4;
/// In all lists together, at 32 bytes of memory each: eight times what the largest released tokenizer takes.
const MAX_ITEMS: usize = 1 << 23;
const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = (1 << 16) - 1;
/// Some files hold a whole tokenizer.json.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Each type, indexed by its number.
const TYPES: [ValueType; 13] = {
    use ValueType::*;
    [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64]
};
/// Their sizes in bytes: the least, for strings and arrays.
const SIZES: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

pub struct Reader<'a> {
    bytes: &'a [u8],
    pub position: usize,
    items_read: usize,
}

impl<'a> Reader<'a> {
    pub fn at(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position, items_read: 0 }
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.bytes.get(self.position..).and_then(|rest| rest.get(..length)) else {
            bail!("the file is cut short: its header runs past byte {}", self.bytes.len());
        };
        self.position += length;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn f32(&mut self) -> Result<f32> {
        self.array().map(f32::from_le_bytes)
    }

    /// A size too large for this machine saturates, and so fails the bounds check that follows.
    pub fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX))
    }

    pub fn key_count(&mut self) -> Result<usize> {
        self.count(13, MAX_KEYS, "keys")
    }

    pub fn tensor_count(&mut self) -> Result<usize> {
        self.count(24, MAX_TENSORS, "tensors")
    }

    /// A count of items, each at least `item_bytes` long, that the rest of the file can hold.
    pub fn count(&mut self, item_bytes: usize, limit: usize, items: &str) -> Result<usize> {
        let count = self.u64()?;
        let room = (self.bytes.len() - self.position) / item_bytes;
        ensure!(
            count <= room as u64,
            "the file is cut short or damaged: it has no room for a list of {count}"
        );
        ensure!(count <= limit as u64, "a list of {count} {items} is over the limit of {limit}");
        Ok(count as usize)
    }

    /// Of a key or a tensor.
    pub fn name(&mut self) -> Result<String> {
        self.string(MAX_NAME_BYTES)
    }

    fn string(&mut self, limit: usize) -> Result<String> {
        let length = self.size()?;
        let start = self.position;
        let bytes = self.take(length)?;
        ensure!(length <= limit, "the text at byte {start} has {length} bytes, over the limit of {limit}");
        let text = str::from_utf8(bytes);
        Ok(text.map_err(|_| invalid!("the text at byte {start} is not UTF-8"))?.to_owned())
    }

    fn value_type(&mut self) -> Result<ValueType> {
        let id = self.u32()?;
        TYPES.get(id as usize).copied().ok_or_else(|| invalid!("{id} is not a metadata type"))
    }

    fn value(&mut self, kind: ValueType, depth: usize) -> Result<Value> {
        use ValueType::*;
        Ok(match kind {
            F32 => Value::F32(self.f32()?),
            F64 => Value::F64(f64::from_bits(self.u64()?)),
            Bool => Value::Bool(self.take(1)?[0] != 0),
            String => Value::String(self.string(MAX_TEXT_BYTES)?),
            Array => {
                ensure!(depth < MAX_NESTING, "lists are nested more than {MAX_NESTING} deep");
                let item = self.value_type()?;
                let count = self.count(SIZES[item as usize], MAX_ITEMS, "items")?;
                self.items_read += count;
                ensure!(
                    self.items_read <= MAX_ITEMS,
                    "its lists are over the limit of {MAX_ITEMS} items in all"
                );
                let items = (0..count).map(|_| self.value(item, depth + 1));
                Value::Array(item, items.collect::<Result<_>>()?)
            }
            U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 => {
                let size = SIZES[kind as usize];
                let bytes = self.take(size)?;
                let negative = matches!(kind, I8 | I16 | I32 | I64) && bytes[size - 1] >= 0x80;
                let mut wide = [if negative { 0xFF } else { 0 }; 16];
                wide[..size].copy_from_slice(bytes);
                Value::Integer(kind, i128::from_le_bytes(wide))
            }
        })
    }

    /// Reads one key and its value into `metadata`, and returns the key.
    pub fn entry(&mut self, metadata: &mut Metadata) -> Result<String> {
        let key = self.name()?;
        ensure!(metadata.value(&key).is_none(), "the key {key} appears twice");
        let value = self.value_type().and_then(|kind| self.value(kind, 0)).within(&key)?;
        metadata.set(key.clone(), value);
        Ok(key)
    }
}

pub trait Put {
    fn u32(&mut self, value: u32);
    fn u64(&mut self, value: u64);
    fn string(&mut self, text: &str);
    fn entry(&mut self, key: &str, value: &Value);
}

impl Put for Vec<u8> {
    fn u32(&mut self, value: u32) {
        self.extend(value.to_le_bytes());
    }

    fn u64(&mut self, value: u64) {
        self.extend(value.to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.u64(text.len() as u64);
        self.extend(text.as_bytes());
    }

    fn entry(&mut self, key: &str, value: &Value) {
        self.string(key);
        self.u32(value.value_type() as u32);
        put_value(self, value);
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Integer(kind, value) => out.extend(&value.to_le_bytes()[..SIZES[*kind as usize]]),
        Value::F32(value) => out.u32(value.to_bits()),
        Value::F64(value) => out.u64(value.to_bits()),
        Value::Bool(value) => out.push(u8::from(*value)),
        Value::String(text) => out.string(text),
        Value::Array(kind, items) => {
            out.u32(*kind as u32);
            out.u64(items.len() as u64);
            items.iter().for_each(|item| put_value(out, item));
        }
    }
}

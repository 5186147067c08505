//! Reads the pickle of a state dict as data. The few callables that it may name are never called:
//! each stands for a kind of value.

use std::collections::{BTreeMap, HashMap};

use super::opcodes::*;
use super::view::{Storage, View};
use crate::wire::Reader;
use crate::{Encoding, Result, bail, ensure, invalid};

/// Room for about 100,000 tensors. With the two limits below, it bounds time and memory.
const MAX_BYTES: usize = 16 << 20;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_DIMENSIONS: usize = 8;

/// Each storage class of `torch`, with its encoding where denforge reads it.
const STORAGES: [(&str, Option<Encoding>); 10] = [
    ("FloatStorage", Some(Encoding::F32)),
    ("HalfStorage", Some(Encoding::F16)),
    ("BFloat16Storage", Some(Encoding::Bf16)),
    ("CharStorage", Some(Encoding::I8)),
    ("IntStorage", Some(Encoding::I32)),
    ("LongStorage", Some(Encoding::I64)),
    ("DoubleStorage", None),
    ("ShortStorage", None),
    ("ByteStorage", None),
    ("BoolStorage", None),
];

/// Compound values are indices into the [`Machine`], so that no nesting or sharing can make one large.
#[derive(Clone, Copy)]
enum Value<'a> {
    /// Anything that says nothing about a tensor.
    Ignored,
    Integer(i64),
    Text(&'a str),
    Tuple(usize),
    Dict(usize),
    Storage(usize),
    Tensor(usize),
    StorageClass(usize),
    MakeDict,
    MakeTensor,
    MakeParameter,
}

/// The allow-list.
fn global<'a>(module: &str, name: &str) -> Result<Value<'a>> {
    Ok(match (module, name, STORAGES.iter().position(|&(class, _)| class == name)) {
        ("collections", "OrderedDict", _) => Value::MakeDict,
        ("torch._utils", "_rebuild_tensor_v2", _) => Value::MakeTensor,
        ("torch._utils", "_rebuild_parameter", _) => Value::MakeParameter,
        ("torch", _, Some(class)) => Value::StorageClass(class),
        _ => bail!(
            "it names {}.{}, which is no part of a plain state dict, and denforge runs no code from a file",
            module.escape_debug(),
            name.escape_debug()
        ),
    })
}

struct Machine<'a> {
    reader: Reader<'a>,
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    tuples: Vec<Vec<Value<'a>>>,
    dicts: Vec<BTreeMap<&'a str, Value<'a>>>,
    storages: Vec<Storage<'a>>,
    tensors: Vec<View<'a>>,
}

/// The tensors of the dictionary that a pickle holds. Its other entries are left out.
pub fn tensors(pickle: &[u8]) -> Result<Vec<(&str, View<'_>)>> {
    ensure!(pickle.len() <= MAX_BYTES, "it has {} bytes, too many for a state dict", pickle.len());
    let mut machine = Machine {
        reader: Reader::at(pickle, 0),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
        tuples: Vec::new(),
        dicts: Vec::new(),
        storages: Vec::new(),
        tensors: Vec::new(),
    };
    let Value::Dict(root) = machine.run()? else { bail!("it is not a dictionary of tensors") };
    let tensors = machine.dicts[root].iter().filter_map(|(&name, value)| match value {
        Value::Tensor(index) => Some((name, machine.tensors[*index].clone())),
        _ => None,
    });
    let tensors: Vec<_> = tensors.collect();
    ensure!(!tensors.is_empty(), "its dictionary holds no tensors, so it is not a model's state dict");
    Ok(tensors)
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<Value<'a>> {
        loop {
            let value = match self.reader.take(1)?[0] {
                STOP => return self.pop(),
                NONE | EMPTY_LIST | NEWTRUE | NEWFALSE => Value::Ignored,
                BINFLOAT => self.reader.take(8).map(|_| Value::Ignored)?,
                BININT1 => Value::Integer(self.unsigned(1)? as i64),
                BININT2 => Value::Integer(self.unsigned(2)? as i64),
                BININT => Value::Integer((self.reader.u32()? as i32).into()),
                LONG1 => self.long()?,
                SHORT_BINUNICODE => self.text(1)?,
                BINUNICODE => self.text(4)?,
                EMPTY_DICT => self.dict(),
                EMPTY_TUPLE => self.tuple(Vec::new()),
                TUPLE => self.pop_marked().map(|items| self.tuple(items))?,
                code @ TUPLE1..=TUPLE3 => {
                    self.pop_many((code - TUPLE1 + 1).into()).map(|items| self.tuple(items))?
                }
                BINGET => self.recall(1)?,
                LONG_BINGET => self.recall(4)?,
                GLOBAL => global(self.line()?, self.line()?)?,
                STACK_GLOBAL => self.stack_global()?,
                BINPERSID => self.storage()?,
                REDUCE => self.reduce()?,
                code => {
                    self.change_in_place(code)?;
                    continue;
                }
            };
            self.stack.push(value);
        }
    }

    /// The opcodes that push nothing.
    fn change_in_place(&mut self, code: u8) -> Result<()> {
        match code {
            PROTO => _ = self.reader.take(1)?,
            FRAME => _ = self.reader.take(8)?,
            MARK => self.marks.push(self.stack.len()),
            BINPUT => self.unsigned(1).and_then(|slot| self.remember(slot))?,
            LONG_BINPUT => self.unsigned(4).and_then(|slot| self.remember(slot))?,
            MEMOIZE => self.remember(self.memo.len())?,
            SETITEM => self.pop_many(2).and_then(|items| self.set_items(&items))?,
            SETITEMS => self.pop_marked().and_then(|items| self.set_items(&items))?,
            // BUILD only gives a state dict its `_metadata`.
            APPEND | BUILD => _ = self.pop()?,
            APPENDS => drop(self.pop_marked()?),
            _ => bail!(
                "its opcode {code:#04x} at byte {} has no place in a state dict",
                self.reader.position - 1
            ),
        }
        Ok(())
    }

    fn damaged(&self) -> crate::Error {
        invalid!("it is damaged before byte {}", self.reader.position)
    }

    fn unsigned(&mut self, bytes: usize) -> Result<usize> {
        Ok(self.reader.take(bytes)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn long(&mut self) -> Result<Value<'a>> {
        let length = self.unsigned(1)?;
        let bytes = self.reader.take(length)?;
        let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
        let number = bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte));
        Ok(if length <= 8 { Value::Integer(number) } else { Value::Ignored })
    }

    fn text(&mut self, length_bytes: usize) -> Result<Value<'a>> {
        let length = self.unsigned(length_bytes)?;
        let text = str::from_utf8(self.reader.take(length)?).map_err(|_| self.damaged())?;
        Ok(if length <= MAX_TEXT_BYTES { Value::Text(text) } else { Value::Ignored })
    }

    fn line(&mut self) -> Result<&'a str> {
        let start = self.reader.position;
        while self.reader.take(1)? != b"\n" {}
        let length = self.reader.position - start;
        self.reader.position = start;
        let line = str::from_utf8(&self.reader.take(length)?[..length - 1]).ok();
        line.filter(|_| length <= MAX_TEXT_BYTES).ok_or_else(|| self.damaged())
    }

    fn pop(&mut self) -> Result<Value<'a>> {
        self.stack.pop().ok_or_else(|| self.damaged())
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Value<'a>>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| self.damaged())?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Value<'a>>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or_else(|| self.damaged())?)
    }

    fn remember(&mut self, slot: usize) -> Result<()> {
        let top = *self.stack.last().ok_or_else(|| self.damaged())?;
        self.memo.insert(slot, top);
        Ok(())
    }

    fn recall(&mut self, slot_bytes: usize) -> Result<Value<'a>> {
        let slot = self.unsigned(slot_bytes)?;
        self.memo.get(&slot).copied().ok_or_else(|| self.damaged())
    }

    fn tuple(&mut self, items: Vec<Value<'a>>) -> Value<'a> {
        self.tuples.push(items);
        Value::Tuple(self.tuples.len() - 1)
    }

    fn dict(&mut self) -> Value<'a> {
        self.dicts.push(BTreeMap::new());
        Value::Dict(self.dicts.len() - 1)
    }

    fn set_items(&mut self, items: &[Value<'a>]) -> Result<()> {
        let (Some(&Value::Dict(dict)), (pairs, [])) = (self.stack.last(), items.as_chunks()) else {
            return Err(self.damaged());
        };
        for &[key, value] in pairs {
            if let Value::Text(key) = key {
                self.dicts[dict].insert(key, value);
            }
        }
        Ok(())
    }

    fn stack_global(&mut self) -> Result<Value<'a>> {
        let [Value::Text(module), Value::Text(name)] = self.pop_many(2)?[..] else {
            return Err(self.damaged());
        };
        global(module, name)
    }

    fn storage(&mut self) -> Result<Value<'a>> {
        use Value::{StorageClass, Text, Tuple};
        let Tuple(id) = self.pop()? else { return Err(self.damaged()) };
        let [Text("storage"), StorageClass(class), Text(key), _device, _length] = self.tuples[id][..] else {
            return Err(self.damaged());
        };
        let (class, encoding) = STORAGES[class];
        self.storages.push(Storage { key, class, encoding });
        Ok(Value::Storage(self.storages.len() - 1))
    }

    fn reduce(&mut self) -> Result<Value<'a>> {
        let [callable, Value::Tuple(arguments)] = self.pop_many(2)?[..] else { return Err(self.damaged()) };
        match (callable, &self.tuples[arguments][..]) {
            (Value::MakeDict, []) => Ok(self.dict()),
            (Value::MakeParameter, &[tensor @ Value::Tensor(_), _trainable, _hooks]) => Ok(tensor),
            (Value::MakeTensor, arguments) => {
                // A seventh argument marks a tensor as lazily negated or conjugated.
                ensure!(arguments.len() != 7, "a tensor carries flags that change its values");
                let view = self.view(arguments).ok_or_else(|| self.damaged())?;
                self.tensors.push(view);
                Ok(Value::Tensor(self.tensors.len() - 1))
            }
            _ => Err(self.damaged()),
        }
    }

    fn view(&self, arguments: &[Value<'a>]) -> Option<View<'a>> {
        let &[Value::Storage(storage), offset, shape, strides, _trainable, _hooks] = arguments else {
            return None;
        };
        let size =
            |value| if let Value::Integer(number) = value { usize::try_from(number).ok() } else { None };
        let sizes = |value| match value {
            Value::Tuple(tuple) if self.tuples[tuple].len() <= MAX_DIMENSIONS => {
                self.tuples[tuple].iter().copied().map(size).collect::<Option<Vec<_>>>()
            }
            _ => None,
        };
        let offset = size(offset)?;
        let shape = sizes(shape)?;
        let strides = sizes(strides)?;
        let storage = self.storages[storage];
        (shape.len() == strides.len()).then_some(View { storage, offset, shape, strides })
    }
}

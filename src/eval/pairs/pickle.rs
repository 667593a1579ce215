//! InsightFace's `.bin`: a pickle of 2N encoded images and N booleans.
//!
//! Only the opcodes that build such data are read. The few callables that Python and NumPy write for bytes and
//! arrays are recognised by name, and none is called.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::{MAX_PAIRS, Pair, Pairs};
use crate::data::Images;

/// An opcode adds at most about 50 bytes, so this bounds the memory. An array takes about 20.
const MAX_OPCODES: usize = 10_000_000;
const DAMAGED: &str = "the pickle is damaged";
const LAYOUT: &str = "it is not InsightFace's tuple of 2N encoded images and N booleans";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Callable {
    Encode,
    Reconstruct,
    ArrayClass,
    Dtype,
    FromBuffer,
    Scalar,
}

/// Data stays where it is in the file, so a memo reference copies nothing and no value owns another.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Value<'a> {
    None,
    /// Booleans too.
    Integer(i64),
    Text(&'a [u8]),
    Bytes(Bytes<'a>),
    Callable(Callable),
    /// Of whole numbers of this many bytes.
    Dtype(usize),
    /// A position among the machine's objects, which may change after they are made.
    Object(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Bytes<'a> {
    stored: &'a [u8],
    /// Protocol 2 writes each byte as a character.
    is_text: bool,
}

impl Bytes<'_> {
    fn decoded(self) -> Result<Vec<u8>> {
        if !self.is_text {
            return Ok(self.stored.into());
        }
        str::from_utf8(self.stored)?.chars().map(|letter| u8::try_from(letter).context(DAMAGED)).collect()
    }
}

enum Object<'a> {
    Sequence(Vec<Value<'a>>),
    /// The size of an item, and the items. `None` until its state is set.
    Array(Option<(usize, Bytes<'a>)>),
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    objects: Vec<Object<'a>>,
}

pub fn pairs(file: &[u8]) -> Result<Pairs> {
    ensure!(!file.is_empty(), "the file is empty");
    let mut machine = Machine { rest: file, ..Machine::default() };
    let whole = machine.run()?;
    let &[images, verdicts] = machine.items(whole)? else { bail!(LAYOUT) };
    let (images, verdicts) = (machine.items(images)?, machine.verdicts(verdicts)?);
    ensure!(
        images.len() == 2 * verdicts.len(),
        "it has {} images for {} pairs",
        images.len(),
        verdicts.len()
    );

    // By place first, so that many references to one large image cost nothing.
    let (mut by_place, mut by_content, mut places) = (HashMap::new(), HashMap::new(), Vec::new());
    let mut files = Vec::new();
    for (position, &image) in images.iter().enumerate() {
        let bytes = match image {
            Value::Bytes(bytes) => bytes,
            other => machine.array(other).filter(|&(size, _)| size == 1).context(LAYOUT)?.1,
        };
        let known = by_place.entry(bytes.stored.as_ptr());
        let place = *known.or_insert_with(|| *by_content.entry(bytes.stored).or_insert(files.len()));
        if place == files.len() {
            files
                .push((format!("image {} of pair {}", position % 2 + 1, position / 2 + 1), bytes.decoded()?));
        }
        places.push(Some(place));
    }
    let pairs =
        places.as_chunks().0.iter().zip(verdicts).map(|(&images, same)| Pair { images, same }).collect();
    Ok(Pairs { images: Images::encoded(files), pairs })
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<Value<'a>> {
        for _ in 0..MAX_OPCODES {
            match self.take(1)?[0] {
                b'.' => return self.pop(),
                opcode => {
                    let made = self.step(opcode)?;
                    self.stack.extend(made);
                }
            }
        }
        bail!("it is past the limit of {MAX_OPCODES} opcodes")
    }

    /// Returns what goes on the stack. The opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<Option<Value<'a>>> {
        let raw = |stored| Value::Bytes(Bytes { stored, is_text: false });
        Ok(Some(match opcode {
            // PROTO and FRAME
            0x80 => return self.take(1).map(|_| None),
            0x95 => return self.take(8).map(|_| None),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(None);
            }
            b'N' => Value::None,
            0x88 => Value::Integer(1),
            0x89 => Value::Integer(0),
            b'K' => Value::Integer(self.number(1)? as i64),
            b'M' => Value::Integer(self.number(2)? as i64),
            b'J' => Value::Integer((self.number(4)? as i32).into()),
            // LONG1, which Python 2 writes for a shape on Windows
            0x8a => Value::Integer(little_endian(self.counted(1)?) as i64),
            // Python 2's strings are bytes too.
            b'U' | b'C' => raw(self.counted(1)?),
            b'T' | b'B' => raw(self.counted(4)?),
            0x8e | 0x96 => raw(self.counted(8)?),
            0x8c => Value::Text(self.counted(1)?),
            b'X' => Value::Text(self.counted(4)?),
            b']' | b')' => self.add(Object::Sequence(Vec::new())),
            // TUPLE1 to TUPLE3, TUPLE and LIST
            0x85..=0x87 | b't' | b'l' => {
                let items = self.pop_many((opcode >= 0x85).then(|| usize::from(opcode - 0x84)))?;
                self.add(Object::Sequence(items))
            }
            // APPEND and APPENDS
            b'a' | b'e' => {
                let (items, list) = (self.pop_many((opcode == b'a').then_some(1))?, self.pop()?);
                let Some(Object::Sequence(own)) = self.object_mut(list) else { bail!(DAMAGED) };
                own.extend(items);
                list
            }
            // BINPUT, LONG_BINPUT and MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    b'q' => self.number(1)?,
                    b'r' => self.number(4)?,
                    _ => self.memo.len(),
                };
                let value = self.pop()?;
                self.memo.insert(key, value);
                value
            }
            // BINGET and LONG_BINGET
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                *self.memo.get(&key).context(DAMAGED)?
            }
            // GLOBAL and INST, which only a refusal comes of
            b'c' | b'i' => callable(self.line()?, self.line()?)?,
            // STACK_GLOBAL
            0x93 => match (self.pop()?, self.pop()?) {
                (Value::Text(name), Value::Text(module)) => callable(module, name)?,
                _ => bail!(DAMAGED),
            },
            // REDUCE
            b'R' => {
                let (arguments, called) = (self.pop()?, self.pop()?);
                self.reduce(called, arguments)?
            }
            // BUILD
            b'b' => {
                let (state, built) = (self.pop()?, self.pop()?);
                match (built, self.items(state)?) {
                    (Value::Dtype(_), _) => {}
                    (_, &[_, _, Value::Dtype(size), _, Value::Bytes(bytes)]) => {
                        let Some(Object::Array(array)) = self.object_mut(built) else { bail!(DAMAGED) };
                        *array = Some((size, bytes));
                    }
                    _ => bail!(LAYOUT),
                }
                built
            }
            _ => bail!("{LAYOUT}, as a pickle of protocol 2 to 5: it has the opcode {opcode:#04x}"),
        }))
    }

    /// What the call would have returned.
    fn reduce(&mut self, called: Value<'a>, arguments: Value<'a>) -> Result<Value<'a>> {
        let Value::Callable(called) = called else { bail!(DAMAGED) };
        Ok(match (called, self.items(arguments)?) {
            (Callable::Encode, &[Value::Text(stored), Value::Text(b"latin1" | b"latin-1")]) => {
                Value::Bytes(Bytes { stored, is_text: true })
            }
            (Callable::Dtype, &[Value::Text(code) | Value::Bytes(Bytes { stored: code, .. }), ..]) => {
                match code {
                    &[b'b' | b'u' | b'i', size @ b'1'..=b'8'] => Value::Dtype((size - b'0').into()),
                    _ => bail!("{LAYOUT}: it has an array of {:?}", shown(code)),
                }
            }
            (Callable::Reconstruct, &[Value::Callable(Callable::ArrayClass), ..]) => {
                self.add(Object::Array(None))
            }
            (Callable::FromBuffer, &[Value::Bytes(bytes), Value::Dtype(size), ..]) => {
                self.add(Object::Array(Some((size, bytes))))
            }
            (Callable::Scalar, &[Value::Dtype(_), Value::Bytes(bytes)]) if bytes.stored.len() <= 16 => {
                Value::Integer(little_endian(&bytes.decoded()?) as i64)
            }
            _ => bail!(LAYOUT),
        })
    }

    fn verdicts(&self, all: Value<'a>) -> Result<Vec<bool>> {
        let verdict = |value: Value| match value {
            Value::Integer(number @ (0 | 1)) => Ok(number == 1),
            _ => bail!(LAYOUT),
        };
        let verdicts: Vec<bool> = match self.array(all) {
            Some((size, bytes)) => {
                let items = bytes.decoded()?;
                items.chunks(size).map(|item| verdict(Value::Integer(little_endian(item) as i64))).collect()
            }
            None => self.items(all)?.iter().copied().map(verdict).collect::<Result<_>>(),
        }?;
        ensure!(
            (1..=MAX_PAIRS).contains(&verdicts.len()),
            "it has {} pairs, and the limit is 1 to {MAX_PAIRS}",
            verdicts.len()
        );
        Ok(verdicts)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).context("the file is cut short")
    }

    fn number(&mut self, bytes: usize) -> Result<usize> {
        self.take(bytes).map(little_endian)
    }

    /// As many bytes as the number in front of them says.
    fn counted(&mut self, count_bytes: usize) -> Result<&'a [u8]> {
        let count = self.number(count_bytes)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let length = memchr::memchr(b'\n', self.rest).unwrap_or(self.rest.len());
        Ok(&self.take(length + 1)?[..length])
    }

    fn pop(&mut self) -> Result<Value<'a>> {
        self.stack.pop().context(DAMAGED)
    }

    /// With no count, all since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Value<'a>>> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        Ok(self.stack.drain(start.filter(|&start| start <= self.stack.len()).context(DAMAGED)?..).collect())
    }

    fn add(&mut self, object: Object<'a>) -> Value<'a> {
        self.objects.push(object);
        Value::Object(self.objects.len() - 1)
    }

    fn object(&self, value: Value) -> Option<&Object<'a>> {
        if let Value::Object(at) = value { self.objects.get(at) } else { None }
    }

    fn object_mut(&mut self, value: Value) -> Option<&mut Object<'a>> {
        if let Value::Object(at) = value { self.objects.get_mut(at) } else { None }
    }

    fn items(&self, value: Value) -> Result<&[Value<'a>]> {
        if let Some(Object::Sequence(items)) = self.object(value) { Ok(items) } else { bail!(LAYOUT) }
    }

    fn array(&self, value: Value) -> Option<(usize, Bytes<'a>)> {
        if let Object::Array(array) = self.object(value)? { *array } else { None }
    }
}

fn callable(module: &[u8], name: &[u8]) -> Result<Value<'static>> {
    let within_numpy = module.strip_prefix(b"numpy.core.").or(module.strip_prefix(b"numpy._core."));
    Ok(Value::Callable(match (module, within_numpy, name) {
        (b"_codecs", _, b"encode") => Callable::Encode,
        (b"numpy", _, b"ndarray") => Callable::ArrayClass,
        (b"numpy", _, b"dtype") => Callable::Dtype,
        (_, Some(b"multiarray"), b"_reconstruct") => Callable::Reconstruct,
        (_, Some(b"multiarray"), b"scalar") => Callable::Scalar,
        (_, Some(b"numeric"), b"_frombuffer") => Callable::FromBuffer,
        _ => bail!(
            "it is refused, since it names the callable {:?}, which no file of pairs needs. Nothing was run",
            format!("{}.{}", shown(module), shown(name))
        ),
    }))
}

/// Of the lowest eight bytes.
fn little_endian(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn shown(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(80)]).into()
}

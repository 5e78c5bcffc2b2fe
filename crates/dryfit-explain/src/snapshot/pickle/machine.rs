//! Pickle's stack machine, with only the instructions that build plain data.

use foldhash::HashSet;

use super::Flaw;
use super::heap::Heap;
use super::value::{Tag, Value};

const MAX_MARKS: usize = 64;
const MAX_STRING_BYTES: u64 = 16 << 20;

const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const POP: u8 = b'0';
const POP_MARK: u8 = b'1';
const MEMOIZE: u8 = 0x94;
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';
const NONE: u8 = b'N';
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const BININT: u8 = b'J';
const LONG1: u8 = 0x8a;
const BINFLOAT: u8 = b'G';
const EMPTY_LIST: u8 = b']';
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const EMPTY_DICT: u8 = b'}';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
const EMPTY_TUPLE: u8 = b')';
const TUPLE: u8 = b't';
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const EMPTY_SET: u8 = 0x8f;
const ADDITEMS: u8 = 0x90;
const FROZENSET: u8 = 0x91;
const GLOBAL: u8 = b'c';
const STACK_GLOBAL: u8 = 0x93;
/// Those that call something, or ask the caller for an object.
const CALLS: &[u8] = b"RbioPQ\x81\x82\x83\x84\x92\x97\x98";
/// Those above that bytes follow.
const WITH_ARGUMENTS: [u8; 11] =
    [PROTO, FRAME, BINPUT, LONG_BINPUT, BINGET, LONG_BINGET, BININT1, BININT2, BININT, LONG1, BINFLOAT];

/// For the instructions that hold a string or bytes: how many bytes its length takes.
fn length_bytes(instruction: u8) -> Option<usize> {
    match instruction {
        0x8c | b'U' | b'C' => Some(1),
        b'X' | b'T' | b'B' | 0x8b => Some(4),
        0x8d | 0x8e | 0x96 => Some(8),
        _ => None,
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn integer(bytes: &[u8]) -> Value {
    match bytes.last() {
        Some(0x80..) => Value::NOTHING,
        _ if bytes.len() > 8 => Value::from_number(u64::MAX),
        _ => Value::from_number(little_endian(bytes)),
    }
}

pub struct Machine {
    pub heap: Heap,
    pub result: Option<Value>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// Containers that the memo has handed out. Python adds to one of those only if it holds itself.
    shared: HashSet<(bool, usize)>,
}

fn identity(container: Value) -> (bool, usize) {
    (container.is(Tag::List) || container.is(Tag::Dict), container.index())
}

impl Machine {
    pub fn new() -> Self {
        let (stack, marks, memo, shared) = Default::default();
        Self { heap: Heap::new(), result: None, stack, marks, memo, shared }
    }

    pub fn bytes(&self) -> usize {
        self.heap.bytes() + size_of::<Value>() * (self.stack.len() + self.memo.len() + 4 * self.shared.len())
    }

    /// Runs the whole instructions in `bytes`, and returns what is left.
    pub fn run<'a>(&mut self, mut bytes: &'a [u8]) -> Result<&'a [u8], Flaw> {
        loop {
            bytes = self.recall_frames(bytes);
            let (value, rest) = match *bytes {
                [BINGET, index, ref rest @ ..] => (self.recall(index.into())?, rest),
                [LONG_BINGET, a, b, c, d, ref rest @ ..] => {
                    (self.recall(u32::from_le_bytes([a, b, c, d]))?, rest)
                }
                [BININT1, a, ref rest @ ..] => (Value::from_number(a.into()), rest),
                [BININT2, a, b, ref rest @ ..] => {
                    (Value::from_number(u16::from_le_bytes([a, b]).into()), rest)
                }
                [BININT, a, b, c, d, ref rest @ ..] => (integer(&[a, b, c, d]), rest),
                [LONG1, length, ref rest @ ..] if rest.len() >= length.into() => {
                    let (digits, rest) = rest.split_at(length.into());
                    (integer(digits), rest)
                }
                [EMPTY_DICT, ref rest @ ..] => (Value::new(Tag::EmptyDict, Value::UNNOTED), rest),
                [EMPTY_LIST | EMPTY_TUPLE | EMPTY_SET, ref rest @ ..] => {
                    (Value::new(Tag::EmptyList, Value::UNNOTED), rest)
                }
                [NONE, ref rest @ ..] | [BINFLOAT, _, _, _, _, _, _, _, _, ref rest @ ..] => {
                    (Value::NOTHING, rest)
                }
                [NEWTRUE, ref rest @ ..] => (Value::from_number(1), rest),
                [NEWFALSE, ref rest @ ..] => (Value::from_number(0), rest),
                _ => match self.rearrange(bytes)? {
                    Some(rest) => {
                        bytes = rest;
                        continue;
                    }
                    None => return Ok(bytes),
                },
            };
            self.stack.push(value);
            bytes = rest;
        }
    }

    /// Nine in ten instructions repeat a frame or a string, so those have a loop of their own.
    #[inline(always)]
    fn recall_frames<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [u8] {
        let memo = &self.memo[..];
        loop {
            let (index, rest) = match *bytes {
                [BINGET, index, ref rest @ ..] => (index.into(), rest),
                [LONG_BINGET, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
                _ => return bytes,
            };
            let Some(value) = memo.get(index as usize).filter(|value| !value.can_grow()) else {
                return bytes;
            };
            self.stack.push(*value);
            bytes = rest;
        }
    }

    /// Runs any other instruction. Nothing if it is incomplete, or the last.
    #[inline(always)]
    fn rearrange<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<&'a [u8]>, Flaw> {
        let Some((&instruction, rest)) = bytes.split_first() else { return Ok(None) };
        match (instruction, rest) {
            (MEMOIZE, _) => self.note(self.memo.len())?,
            (BINPUT, [index, rest @ ..]) => return self.note((*index).into()).map(|()| Some(rest)),
            (LONG_BINPUT, &[a, b, c, d, ref rest @ ..]) => {
                return self.note(u32::from_le_bytes([a, b, c, d]) as usize).map(|()| Some(rest));
            }
            (MARK, _) if self.marks.len() == MAX_MARKS => return Err(Flaw::TooDeep),
            (MARK, _) => self.marks.push(self.stack.len()),
            (APPENDS | ADDITEMS, _) => self.marked().and_then(|start| self.fill(start, Heap::extend_list))?,
            (SETITEMS, _) => self.marked().and_then(|start| self.fill(start, Heap::extend_dict))?,
            (APPEND, _) => self.fill(self.last(1)?, Heap::extend_list)?,
            (SETITEM, _) => self.fill(self.last(2)?, Heap::extend_dict)?,
            (TUPLE | FROZENSET, _) => self.marked().and_then(|start| self.gather(start))?,
            (TUPLE1..=TUPLE3, _) => self.gather(self.last((instruction - TUPLE1 + 1).into())?)?,
            // Python writes these only for a tuple that holds itself.
            (POP | POP_MARK, _) => return Err(Flaw::RefersToItself),
            (PROTO, [2..=5, rest @ ..]) | (FRAME, [_, _, _, _, _, _, _, _, rest @ ..]) => {
                return Ok(Some(rest));
            }
            (PROTO, [protocol, ..]) => return Err(Flaw::Protocol(*protocol)),
            (STOP, _) => {
                self.result = Some(self.stack.pop().ok_or(Flaw::Malformed)?);
                return Ok(None);
            }
            _ if WITH_ARGUMENTS.contains(&instruction) => return Ok(None),
            _ => return self.push_string(instruction, rest),
        }
        Ok(Some(rest))
    }

    fn push_string<'a>(&mut self, instruction: u8, bytes: &'a [u8]) -> Result<Option<&'a [u8]>, Flaw> {
        let width = length_bytes(instruction).ok_or_else(|| self.refuse(instruction, bytes))?;
        let Some((length, rest)) = bytes.split_at_checked(width) else { return Ok(None) };
        let length = little_endian(length);
        if length > MAX_STRING_BYTES {
            return Err(Flaw::LongString(length));
        }
        let Some((text, rest)) = rest.split_at_checked(length as usize) else { return Ok(None) };
        self.stack.push(self.heap.add_text(text));
        Ok(Some(rest))
    }

    #[cold]
    fn refuse(&self, instruction: u8, rest: &[u8]) -> Flaw {
        let names: Vec<_> = match instruction {
            GLOBAL => rest.split(|byte| *byte == b'\n').take(2).map(String::from_utf8_lossy).collect(),
            STACK_GLOBAL => {
                let names = &self.stack[self.stack.len().saturating_sub(2)..];
                names.iter().filter_map(|name| self.heap.text(*name)).map(Into::into).collect()
            }
            _ if CALLS.contains(&instruction) => Vec::new(),
            _ => return Flaw::Malformed,
        };
        Flaw::Code(names.join(".").chars().take(80).collect())
    }

    fn recall(&mut self, index: u32) -> Result<Value, Flaw> {
        let value = *self.memo.get(index as usize).ok_or(Flaw::Malformed)?;
        if value.can_grow() {
            self.shared.insert(identity(value));
        }
        Ok(value)
    }

    #[inline(always)]
    fn note(&mut self, index: usize) -> Result<(), Flaw> {
        let value = self.stack.last_mut().ok_or(Flaw::Malformed)?;
        if let Some(empty) = [Tag::EmptyList, Tag::EmptyDict].into_iter().find(|tag| value.is(*tag)) {
            *value = Value::new(empty, index);
        }
        // Picklers count from 0 or 1 and leave no gaps.
        match index.checked_sub(self.memo.len()) {
            Some(0) => self.memo.push(*value),
            Some(1) => self.memo.extend([Value::NOTHING, *value]),
            Some(_) => return Err(Flaw::Malformed),
            None => self.memo[index] = *value,
        }
        Ok(())
    }

    fn marked(&mut self) -> Result<usize, Flaw> {
        self.marks.pop().filter(|start| *start <= self.stack.len()).ok_or(Flaw::Malformed)
    }

    fn last(&self, count: usize) -> Result<usize, Flaw> {
        self.stack.len().checked_sub(count).ok_or(Flaw::Malformed)
    }

    /// Moves the values from `start` on into the container below them.
    #[inline(always)]
    fn fill(
        &mut self,
        start: usize,
        extend: impl FnOnce(&mut Heap, Value, &[Value]) -> Result<Value, Flaw>,
    ) -> Result<(), Flaw> {
        let (below, items) = self.stack.split_at_mut(start);
        let container = below.last_mut().ok_or(Flaw::Malformed)?;
        if container.can_grow() && !self.shared.is_empty() && self.shared.contains(&identity(*container)) {
            return Err(Flaw::RefersToItself);
        }
        let was_empty = container.is(Tag::EmptyList) || container.is(Tag::EmptyDict);
        let noted = self.memo.get_mut(container.index()).filter(|_| was_empty);
        *container = extend(&mut self.heap, *container, items)?;
        if let Some(noted) = noted {
            *noted = *container;
        }
        self.stack.truncate(start);
        Ok(())
    }

    /// Makes a list of the values from `start` on.
    fn gather(&mut self, start: usize) -> Result<(), Flaw> {
        let items = &self.stack[start..];
        // Each entry of a trace has a pool's id, a pair of numbers that one number can stand for.
        let value = match *items {
            [first, second] if first.is(Tag::Number) && second.is(Tag::Number) => {
                Value::from_number((first.index() as u64) << 30 ^ second.index() as u64)
            }
            _ => self.heap.extend_list(Value::new(Tag::EmptyList, Value::UNNOTED), items)?,
        };
        self.stack.truncate(start);
        self.stack.push(value);
        Ok(())
    }
}

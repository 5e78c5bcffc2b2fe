//! Byte-pair encoding joins neighbours, in the order of its list of merges.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::{Token, parse};

/// SentencePiece's mark for a space.
const MARK: char = '\u{2581}';
const GONE: u32 = u32::MAX;
/// Byte-level vocabularies spell everything with characters below this.
const TABLED: u32 = 0x180;

pub struct Bpe {
    vocab: HashMap<Box<str>, u32>,
    tabled: Vec<Option<u32>>,
    /// A pair's rank, and the token that it becomes.
    merges: HashMap<(u32, u32), (u32, u32)>,
    /// Stands for the last character of a word, as `</w>` does.
    suffix: String,
    byte_tokens: Option<Vec<Option<u32>>>,
    unknown: Option<u32>,
    fuses_unknown: bool,
    takes_whole_words: bool,
    /// The characters that some token joins to a following [`MARK`]. None if words can't be parted.
    joined_to_mark: Option<HashSet<char>>,
}

#[derive(Clone, Copy)]
struct Symbol {
    token: u32,
    previous: u32,
    next: u32,
}

#[derive(Default)]
pub struct Scratch {
    symbols: Vec<Symbol>,
    /// Each waiting merge's rank, above its position.
    queue: BinaryHeap<Reverse<u64>>,
}

/// Newer files give each merge as a pair, older ones as one string.
fn merge_pairs(json: &str) -> Result<Vec<(Token<'_>, Token<'_>)>, String> {
    parse(json).or_else(|_| {
        let lines = parse::<Vec<Token>>(json)?.into_iter().filter(|line| !line.0.starts_with("#version"));
        let pair = |Token(line): Token| {
            let (left, right) =
                line.split_once(' ').ok_or_else(|| format!("the merge {line:?} is no pair"))?;
            Ok((Token(left.to_owned().into()), Token(right.to_owned().into())))
        };
        lines.map(pair).collect()
    })
}

impl Bpe {
    pub fn new(options: &Value, vocab: &str, merges: &str) -> Result<Option<Self>, String> {
        if options["continuing_subword_prefix"].as_str().is_some_and(|prefix| !prefix.is_empty()) {
            return Ok(None);
        }
        let vocab: HashMap<Box<str>, u32> = parse(vocab)?;
        let find = |token: &str| vocab.get(token).copied();
        let unknown = match options["unk_token"].as_str().map(find) {
            Some(None) => return Ok(None),
            found => found.flatten(),
        };
        let needed = |token: &str| find(token).ok_or_else(|| format!("a merge names the unknown {token:?}"));
        let merges =
            merge_pairs(merges)?.into_iter().enumerate().map(|(rank, (Token(left), Token(right)))| {
                Ok(((needed(&left)?, needed(&right)?), (rank as u32, needed(&[left, right].concat())?)))
            });
        let merges = merges.collect::<Result<_, String>>()?;
        let tabled = (0..TABLED).map(|code| find(&char::from_u32(code)?.to_string())).collect();
        let byte_tokens = (options["byte_fallback"] == true)
            .then(|| (0..=u8::MAX).map(|byte| find(&format!("<0x{byte:02X}>"))).collect());
        let suffix = options["end_of_word_suffix"].as_str().unwrap_or_default().to_owned();
        let takes_whole_words = options["ignore_merges"] == true;
        let can_part = find(&MARK.to_string()).is_some() && suffix.is_empty() && !takes_whole_words;
        let joined = vocab.keys().flat_map(|token| {
            token.match_indices(MARK).filter_map(|(offset, _)| token[..offset].chars().next_back())
        });
        let joined_to_mark = can_part.then(|| joined.collect());
        let fuses_unknown = options["fuse_unk"] == true;
        Ok(Some(Self {
            vocab,
            tabled,
            merges,
            suffix,
            byte_tokens,
            unknown,
            fuses_unknown,
            takes_whole_words,
            joined_to_mark,
        }))
    }

    fn find(&self, character: char) -> Option<u32> {
        match self.tabled.get(character as usize) {
            Some(token) => *token,
            None => self.vocab.get(&*character.encode_utf8(&mut [0; 4])).copied(),
        }
    }

    /// To Llama and its like, a whole text is one word. It can be parted at most of its marks.
    pub fn sum_parts(&self, word: &str, mut count: impl FnMut(&str) -> usize) -> usize {
        let Some(joined) = &self.joined_to_mark else { return count(word) };
        let (mut total, mut done) = (0, 0);
        for (offset, _) in word.match_indices(MARK) {
            let before = word[..offset].chars().next_back();
            if before.is_some_and(|before| !joined.contains(&before) && self.find(before).is_some()) {
                total += count(&word[done..offset]);
                done = offset;
            }
        }
        total + count(&word[done..])
    }

    fn spell(&self, word: &str, mut push: impl FnMut(u32)) {
        let mut owed_unknown = None;
        for (offset, character) in word.char_indices() {
            let (end, suffixed);
            end = offset + character.len_utf8();
            let (text, token) = if end == word.len() && !self.suffix.is_empty() {
                suffixed = format!("{character}{}", self.suffix);
                (suffixed.as_str(), self.vocab.get(suffixed.as_str()).copied())
            } else {
                (&word[offset..end], self.find(character))
            };
            let as_bytes = || text.bytes().map(|byte| self.byte_tokens.as_ref()?[usize::from(byte)]);
            if let Some(token) = token {
                owed_unknown.take().into_iter().chain([token]).for_each(&mut push);
            } else if as_bytes().all(|token| token.is_some()) {
                as_bytes().flatten().for_each(&mut push);
            } else {
                owed_unknown.filter(|_| !self.fuses_unknown).into_iter().for_each(&mut push);
                owed_unknown = self.unknown;
            }
        }
        owed_unknown.into_iter().for_each(push);
    }

    pub fn count(&self, word: &str, Scratch { symbols, queue }: &mut Scratch) -> usize {
        if self.takes_whole_words && self.vocab.contains_key(word) {
            return 1;
        }
        symbols.clear();
        self.spell(word, |token| {
            let index = symbols.len() as u32;
            symbols.push(Symbol { token, previous: index.wrapping_sub(1), next: index + 1 });
        });
        let merge_at = |symbols: &[Symbol], index: u32| {
            let left = symbols.get(index as usize)?;
            self.merges.get(&(left.token, symbols.get(left.next as usize)?.token)).copied()
        };
        let waiting = |symbols: &[Symbol], index: u32| {
            merge_at(symbols, index).map(|(rank, _)| Reverse(u64::from(rank) << 32 | u64::from(index)))
        };
        let mut count = symbols.len();
        queue.extend((0..count as u32).filter_map(|index| waiting(symbols, index)));
        while let Some(Reverse(entry)) = queue.pop() {
            let (rank, index) = ((entry >> 32) as u32, entry as u32);
            // An earlier merge may have taken either side.
            let Some((_, token)) = merge_at(symbols, index).filter(|merge| merge.0 == rank) else { continue };
            let Symbol { previous, next: right, .. } = symbols[index as usize];
            let next = symbols[right as usize].next;
            symbols[right as usize].token = GONE;
            symbols[index as usize] = Symbol { token, previous, next };
            if let Some(after) = symbols.get_mut(next as usize) {
                after.previous = index;
            }
            count -= 1;
            queue.extend([previous, index].into_iter().filter_map(|index| waiting(symbols, index)));
        }
        count
    }
}

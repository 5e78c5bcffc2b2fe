//! Counts of recent words, in a fixed amount of memory.

use std::hash::BuildHasher;

const SLOTS: usize = 1 << 17;
const MAX_WORD_BYTES: usize = 30;

/// The word, zeros, its length and its count.
type Entry = [u8; MAX_WORD_BYTES + 2];

/// Two entries fill a cache line. The first was used more recently.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Slot([Entry; 2]);

#[derive(Default)]
pub struct Memo {
    slots: Vec<Slot>,
    hasher: foldhash::fast::FixedState,
}

impl Memo {
    #[inline]
    pub fn get_or(&mut self, word: &str, count: impl FnOnce() -> usize) -> usize {
        const COUNT: usize = MAX_WORD_BYTES + 1;
        if word.len() > MAX_WORD_BYTES {
            return count();
        }
        if self.slots.is_empty() {
            self.slots = vec![Slot::default(); SLOTS];
        }
        let Slot(entries) = &mut self.slots[self.hasher.hash_one(word) as usize % SLOTS];
        let mut entry = Entry::default();
        entry[..word.len()].copy_from_slice(word.as_bytes());
        entry[MAX_WORD_BYTES] = word.len() as u8;
        if entries[0][..COUNT] != entry[..COUNT] {
            if entries[1][..COUNT] != entry[..COUNT] {
                let count = count();
                let Ok(small) = u8::try_from(count) else { return count };
                entry[COUNT] = small;
                entries[1] = entry;
            }
            entries.swap(0, 1);
        }
        entries[0][COUNT].into()
    }
}

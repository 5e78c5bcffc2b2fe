//! Finds the tokens that begin a text.

use foldhash::HashMap;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Edge {
    node: u32,
    token: u32,
}

/// Node 0 is the root.
#[derive(Default)]
pub struct Trie {
    edges: HashMap<(u32, char), Edge>,
}

impl Trie {
    pub fn insert(&mut self, text: &str, token: u32) {
        let mut node = 0;
        for (offset, character) in text.char_indices() {
            let fresh = Edge { node: self.edges.len() as u32 + 1, token: NONE };
            let edge = self.edges.entry((node, character)).or_insert(fresh);
            if offset + character.len_utf8() == text.len() {
                edge.token = token;
            }
            node = edge.node;
        }
    }

    /// The length in bytes and the number of each token that begins `text`, shortest first.
    pub fn prefixes(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        let steps = text.char_indices().scan(0, |node, (offset, character)| {
            let edge = self.edges.get(&(*node, character))?;
            *node = edge.node;
            Some((offset + character.len_utf8(), edge.token))
        });
        steps.filter(|&(_, token)| token != NONE)
    }
}

//! One rank's place in a communicator.

use std::time::Duration;

use super::mailbox::{Mailbox, Ticket};
use crate::boundary::process::is_running;
use crate::gpu::machine;

/// A dead peer's own error should be the one that ends the job.
const MOURNING: Duration = Duration::from_secs(10);
/// PyTorch's default limit for a collective.
const PATIENCE: Duration = Duration::from_secs(600);

/// Why a call can't complete.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    SharedCard,
    PeerIsGone,
    /// The ranks made different calls, or none.
    Mismatch,
}

/// Collectives and sends each keep their own order.
#[derive(Clone, Copy)]
pub enum Line {
    Collective,
    Direct,
}

pub struct Group {
    pub name: String,
    pub rank: usize,
    pub size: usize,
    pub card: usize,
    /// The other ranks' process ids, once they have said hello.
    pub pids: Vec<u32>,
    pub splits: u64,
    /// Where this rank stands for all: the size and letter of its latest broadcast.
    pub last_said: (usize, Vec<u8>),
    /// Absent where this rank stands for all.
    mailboxes: Option<[Mailbox; 2]>,
}

/// A letter that a peer owes.
pub struct Due {
    ticket: Ticket,
    pid: Option<u32>,
}

impl Group {
    pub fn join(name: String, rank: usize, size: usize, card: usize) -> Self {
        let open = |line| Mailbox::open(&format!("{name}-{line}"), rank);
        let mailboxes = machine().world_size.is_none().then(|| ["collective", "direct"].map(open));
        Self { name, rank, size, card, pids: Vec::new(), splits: 0, last_said: (0, Vec::new()), mailboxes }
    }

    pub fn has_peers(&self) -> bool {
        self.mailboxes.is_some()
    }

    pub fn post(&mut self, line: Line, to: usize, letter: &[u8]) {
        if let Some(mailboxes) = &mut self.mailboxes {
            mailboxes[line as usize].post(to, letter);
        }
    }

    pub fn expect(&mut self, line: Line, from: usize) -> Option<Due> {
        let ticket = self.mailboxes.as_mut()?[line as usize].expect(from);
        Some(Due { ticket, pid: self.pids.get(from).copied() })
    }

    /// Tells every rank two numbers, and asks for theirs.
    pub fn canvass(&mut self, numbers: [i64; 2]) -> Vec<Due> {
        let letter = numbers.map(i64::to_ne_bytes).concat();
        (0..self.size).for_each(|peer| self.post(Line::Collective, peer, &letter));
        (0..self.size).filter_map(|peer| self.expect(Line::Collective, peer)).collect()
    }
}

impl Due {
    pub fn wait(self) -> Result<Vec<u8>, Trouble> {
        let (mut last_alive, mut trouble) = (Duration::ZERO, Trouble::Mismatch);
        let letter = self.ticket.wait(|waited| {
            if waited > last_alive + MOURNING / 10 && self.pid.is_none_or(is_running) {
                last_alive = waited;
            }
            if waited > last_alive + MOURNING {
                trouble = Trouble::PeerIsGone;
                return false;
            }
            waited < PATIENCE
        });
        letter.ok_or(trouble)
    }

    /// The answer to [`Group::canvass`].
    pub fn numbers(self) -> Result<[i64; 2], Trouble> {
        match self.wait()?.as_chunks() {
            (&[first, second], []) => Ok([first, second].map(i64::from_ne_bytes)),
            _ => Err(Trouble::Mismatch),
        }
    }
}

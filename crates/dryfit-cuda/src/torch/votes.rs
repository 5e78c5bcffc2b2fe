//! How look-ahead keeps the ranks in step, whichever backend they use.

use crate::boundary::process::PerProcess;
use crate::gpu::ranks::mailbox::Mailbox;

static MAILBOX: PerProcess<Option<Mailbox>> = PerProcess::new();

export_value! {
    /// The least of the ranks' numbers. If one never votes, the watcher ends the wait.
    fn dryfit_least(rank: usize, size: usize, number: u64) -> u64 {
        let mut slot = MAILBOX.lock();
        let mailbox = slot.get_or_insert_with(|| Mailbox::open("votes", rank));
        let peers = || (0..size).filter(|peer| *peer != rank);
        peers().for_each(|peer| mailbox.post(peer, &number.to_ne_bytes()));
        let votes = peers().filter_map(|peer| mailbox.expect(peer).wait(|_| true)?.try_into().ok());
        votes.map(u64::from_ne_bytes).fold(number, u64::min)
    }
}

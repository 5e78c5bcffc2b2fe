//! Memory that rises from one repetition to the next.

use std::collections::VecDeque;

/// The first step makes the optimizer's state, so a default rehearsal gives four comparable marks.
const STEADY_MARKS: usize = 4;
/// Batches of random sizes rise this many times in a row once in 40,320.
const RISING_MARKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leak {
    pub bytes_each: u64,
    /// "step" or "evaluation batch".
    pub unit: &'static str,
    /// About how much it has taken so far.
    pub total_bytes: u64,
}

/// Allocated bytes at the same point of the latest repetitions.
#[derive(Default)]
pub struct Growth(VecDeque<u64>);

impl Growth {
    pub fn mark(&mut self, allocated: u64) {
        self.0.push_front(allocated);
        self.0.truncate(RISING_MARKS);
    }

    fn rises(&self, marks: usize) -> Option<Vec<u64>> {
        let pairs = self.0.iter().zip(self.0.iter().skip(1)).take(marks - 1);
        let rises: Option<Vec<_>> =
            pairs.map(|(new, old)| new.checked_sub(*old).filter(|rise| *rise > 0)).collect();
        rises.filter(|rises| rises.len() == marks - 1)
    }

    /// The rise per repetition, if the latest ones rose by about the same, or rose for long.
    pub fn rate(&self) -> Option<u64> {
        let even = |rises: &Vec<u64>| rises.iter().all(|rise| rise.abs_diff(rises[0]) <= rises[0] / 4);
        let rises = self.rises(RISING_MARKS).or_else(|| self.rises(STEADY_MARKS).filter(even))?;
        Some(rises.iter().sum::<u64>() / rises.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(marks: &[u64]) -> Option<u64> {
        let mut growth = Growth::default();
        marks.iter().for_each(|mark| growth.mark(*mark));
        growth.rate()
    }

    #[test]
    fn tells_a_leak_from_changing_batches() {
        assert_eq!(rate(&[5, 100, 110, 120, 130]), Some(10));
        assert_eq!(rate(&[0, 1, 9, 10, 30, 31, 50, 70]), Some(10));
        assert_eq!(rate(&[5, 100, 101, 150, 160]), None);
        assert_eq!(rate(&[100, 100, 100, 100, 100]), None);
        assert_eq!(rate(&[100, 110, 120]), None);
    }
}

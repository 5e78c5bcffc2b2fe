//! Seeded random input: damaged samples, and well-formed input that makes no sense.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::promises::check;
use crate::samples::*;

/// Each takes out a few bytes, and puts in those from elsewhere and then a random one.
fn edits() -> impl Strategy<Value = Vec<(Index, usize, Index, usize, Option<u8>)>> {
    prop::collection::vec(
        (any::<Index>(), 0..3_usize, any::<Index>(), 0..12_usize, any::<Option<u8>>()),
        1..4,
    )
}

fn damage(mut bytes: Vec<u8>, edits: Vec<(Index, usize, Index, usize, Option<u8>)>) -> Vec<u8> {
    for (at, removed, from, copied, byte) in edits {
        let (at, from) = (at.index(bytes.len()), from.index(bytes.len()));
        let new: Vec<_> = bytes[from..].iter().copied().take(copied.saturating_sub(6)).chain(byte).collect();
        bytes.splice(at..bytes.len().min(at + removed), new);
    }
    bytes
}

fn size() -> impl Strategy<Value = u64> {
    prop_oneof![
        8 => (0..24_u64).prop_map(|count| count * MIB),
        4 => 0..4 * MIB,
        1 => (0..46_u32).prop_map(|power| 1 << power),
    ]
}

fn any_event() -> impl Strategy<Value = Value> {
    let memory = ["segment_alloc", "segment_free", "segment_map", "segment_unmap", "oom", "snapshot"];
    let actions = [&["alloc"; 6][..], &["free_requested"; 3], &["free_completed"; 3], &memory].concat();
    (select(actions), 0..10_u64, size(), 0..CALLERS.len())
        .prop_map(|(action, slot, size, caller)| event(action, slot * 4 * MIB, size, caller))
}

fn any_segment() -> impl Strategy<Value = Value> {
    (0..10_u64, size(), any::<bool>(), any::<Option<bool>>()).prop_map(|(slot, size, expands, state)| {
        let blocks = state.map(|is_allocated| block(slot * 4 * MIB, size / 2, is_allocated));
        segment(slot * 4 * MIB, size, expands, blocks.into_iter().collect())
    })
}

fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Number(_) => vec![value],
        Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
        Value::Object(pairs) => pairs.values_mut().flat_map(numbers).collect(),
        _ => Vec::new(),
    }
}

fn extreme() -> impl Strategy<Value = u64> {
    (0..=64_u32, 0..2_u64).prop_map(|(power, less)| 1_u64.unbounded_shl(power).wrapping_sub(less))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 100,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_pickle(edits in edits()) {
        check(&damage(pickle(&training()), edits));
    }

    #[test]
    fn a_damaged_log(edits in edits()) {
        check(&damage(LOG.into(), edits));
    }

    #[test]
    fn a_senseless_trace(
        segments in prop::collection::vec(any_segment(), 0..3),
        trace in prop::collection::vec(any_event(), 0..30),
    ) {
        if let Some(report) = check(&pickle(&snapshot(segments, trace))) {
            prop_assert!(report.peak_allocated_bytes <= report.peak_reserved_bytes);
            prop_assert_eq!(report.breakdown.map(|breakdown| breakdown.total_bytes), report.peak_allocated_bytes);
        }
    }

    #[test]
    fn a_message_with_any_figures(figures in prop::collection::vec(extreme(), 8)) {
        let sizes = regex::Regex::new(r"[0-9.]+ GiB").unwrap();
        let mut next = figures.iter();
        let log = sizes.replace_all(LOG, |_: &regex::Captures| format!("{} bytes", next.next().unwrap()));
        let report = check(log.as_bytes()).unwrap();
        if (1..1 << 50).contains(&figures[0]) {
            prop_assert_eq!(report.oom.unwrap().requested_bytes, Some(figures[0]));
        }
    }

    #[test]
    fn a_saved_report_with_any_figures(changes in prop::collection::vec((any::<Index>(), extreme()), 1..4)) {
        let report = dryfit_explain::explain("It", &pickle(&training())[..]).unwrap();
        let mut saved = serde_json::to_value(report).unwrap();
        let mut numbers = numbers(&mut saved);
        for (index, number) in changes {
            **index.get_mut(&mut numbers) = number.into();
        }
        check(saved.to_string().as_bytes());
    }
}

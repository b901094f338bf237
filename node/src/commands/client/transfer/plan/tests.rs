use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};

use super::*;

/// A lineage with the next offset of each range, changed as the cluster changes it.
struct Model {
    lineage: Lineage,
    /// Where each range's last record ends, and where its next would go.
    ends: BTreeMap<u32, (u64, u64)>,
    /// The range, the span and the offset of each record, in the order stored.
    records: Vec<(u32, KeySpan, u64)>,
}

impl Model {
    fn new(ranges: u32) -> Self {
        Self { lineage: Lineage::new(ranges), ends: BTreeMap::new(), records: Vec::new() }
    }

    fn next(&self, range: u32) -> u64 {
        self.ends.get(&range).map_or(0, |&(_, next)| next)
    }

    fn store(&mut self, range: u32, offset: u64) {
        let kin = self.lineage.get(range).filter(|kin| kin.end.is_none()).expect("an active range");
        assert!(offset >= self.next(range));
        self.records.push((range, kin.span, offset));
        self.ends.insert(range, (offset + 1, offset + 1));
    }

    /// `file` has the offsets of the records that are yet to be stored.
    fn take(&mut self, step: Step, file: &mut impl Iterator<Item = u64>) {
        match step {
            Step::Fill(Fill { range, from, records, is_plain, .. }) => {
                assert_eq!(from, self.next(range));
                for offset in file.take(records as usize) {
                    self.store(range, if is_plain { self.next(range) } else { offset });
                }
            }
            Step::AdvanceStart { range, start } => self.ends.entry(range).or_default().0 = start,
            Step::AdvanceEnd { range, end } => self.ends.entry(range).or_default().1 = end,
            Step::Split(range) => self.seal(vec![range]),
            Step::Merge(range) => self.seal(vec![range, self.lineage.other_half(range).unwrap()]),
        }
    }

    fn seal(&mut self, parents: Vec<u32>) {
        let ends = |number| self.ends.get(&number).copied().unwrap_or_default();
        let sealed = Vec::from_iter(parents.iter().map(|&number| Parent { number, end: Offset(ends(number).0) }));
        self.lineage.succeed(&sealed, true, 0);
    }

    fn end(&self, range: u32) -> u64 {
        self.lineage.get(range).unwrap().end.map_or(self.next(range), |end| end.0)
    }

    fn manifest(&self) -> Manifest {
        let saved = self.lineage.iter().filter(|(_, kin)| !kin.is_drained).map(|(number, kin)| {
            let parents = kin.parents.iter().map(|parent| parent.number).collect();
            let lineage = Some(SavedLineage { span: [kin.span.first(), kin.span.last()], parents });
            SavedRange { number, start: 0, end: self.end(number), lineage, purged_to: None }
        });
        Manifest { ranges: saved.collect(), ..Manifest::default() }
    }

    fn change(&mut self, random: &mut StdRng) {
        let range = self.lineage.active().map(|(number, _)| number).choose(random).unwrap();
        let next = self.next(range);
        let step = match random.random_range(0..8) {
            0 | 1 => Step::Split(range),
            2 | 3 if self.lineage.other_half(range).is_ok() => Step::Merge(range),
            4 => Step::AdvanceEnd { range, end: next + 100 },
            _ => return (next..next + 2).for_each(|offset| self.store(range, offset)),
        };
        self.take(step, &mut std::iter::empty());
    }
}

fn sections(records: impl IntoIterator<Item = (u32, u64)>) -> Vec<Section> {
    let mut sections = Vec::new();
    records.into_iter().for_each(|(range, offset)| Section::add(&mut sections, range, offset, false));
    sections
}

#[test]
fn any_history_is_repeated_with_the_same_offsets_whatever_was_removed_and_in_however_many_rounds_it_was_exported() {
    for seed in 0..300 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut old = Model::new(random.random_range(1..=5));
        for changes in [15, 5, 5] {
            let exported = old.records.len();
            (0..changes).for_each(|_| old.change(&mut random));
            old.records[exported..].sort_unstable();
        }
        let trims = seed as usize % 3;
        for range in old.lineage.iter().map(|(number, _)| number).sample(&mut random, trims) {
            old.lineage.note_trimmed(range, false);
        }
        old.records.retain(|record| !old.lineage.get(record.0).unwrap().is_drained && random.random_bool(0.8));

        let manifest = old.manifest();
        let plan = Plan::of(&manifest, &sections(old.records.iter().map(|it| (it.0, it.2)))).unwrap();
        let mut new = Model::new(plan.first_ranges);
        let mut file = Vec::from_iter(old.records.iter().map(|record| record.2)).into_iter();
        plan.steps.iter().for_each(|&step| new.take(step, &mut file));
        old.records.iter_mut().for_each(|record| record.0 = plan.ranges[&record.0].number);
        assert_eq!(new.records, old.records, "seed {seed}");
        let active = |model: &Model| Vec::from_iter(model.lineage.active().map(|(it, kin)| (kin.span, model.end(it))));
        assert_eq!(active(&new), active(&old), "seed {seed}");
        assert!(plan.ranges.values().all(|remade| remade.end == new.end(remade.number)), "seed {seed}");
        assert!(trims > 0 || plan.ranges.iter().all(|(&old, new)| old == new.number), "seed {seed}");
    }
}

#[test]
fn a_million_gaps_take_one_step_and_records_out_of_place_are_refused() {
    let range = SavedRange { number: 0, start: 5, end: 3_000_000, lineage: None, purged_to: None };
    let manifest = Manifest { ranges: vec![range], ..Manifest::default() };
    let plan = Plan::of(&manifest, &sections((0..1_000_000).map(|at| (0, 10 + 2 * at)))).unwrap();
    let fill = Fill { range: 0, from: 5, records: 1_000_000, is_labelled: false, is_plain: false };
    assert_eq!(plan.steps, [Step::Fill(fill), Step::AdvanceEnd { range: 0, end: 3_000_000 }]);

    for records in [&[(0, 4)][..], &[(0, 3_000_000)], &[(0, 7), (0, 7)], &[(1, 7)]] {
        let refusal = Plan::of(&manifest, &sections(records.iter().copied())).unwrap_err();
        assert!(refusal.to_string().contains("out of place"), "{records:?}");
    }
}

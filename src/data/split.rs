//! Holding images out of training.

use std::cmp::Reverse;

use super::Dataset;
use crate::random::{Purpose, Random};

/// Positions in a [`Dataset`], in rising order. Images with the same pixels are always on one side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    pub train: Vec<usize>,
    pub holdout: Vec<usize>,
    /// The people with too few different images to hold any out. All of theirs are trained on.
    pub people_with_too_few: usize,
}

impl Split {
    /// The set's own split if it has one. Else it holds out `holdout` different images of each person who has
    /// more than that. Either way it holds out no picture that is [seen](super::Origin::seen).
    pub fn new(data: &Dataset, holdout: usize, seed: u64) -> Self {
        let copies = data.copies();
        let (held_out, people_with_too_few) = match data.has_own_split() {
            true => (
                copies.iter().filter(|same| data.holds_out_any(same) && !data.has_seen_any(same)).collect(),
                0,
            ),
            false => draw(data, &copies, holdout, seed),
        };
        let mut held = vec![false; data.labels.len()];
        held_out.into_iter().flatten().for_each(|&index| held[index] = true);
        let (holdout, train) = (0..held.len()).partition(|&index| held[index]);
        Self { train, holdout, people_with_too_few }
    }
}

/// The pictures to hold out, and the number of people who have too few.
fn draw<'a>(
    data: &Dataset,
    copies: &'a [Vec<usize>],
    holdout: usize,
    seed: u64,
) -> (Vec<&'a Vec<usize>>, usize) {
    let mut people = vec![Vec::new(); data.classes.len()];
    for same in copies {
        // A picture that is filed under two names has no right answer, so it is never held out.
        if same.iter().all(|&copy| data.labels[copy] == data.labels[same[0]]) {
            people[data.labels[same[0]]].push(same);
        }
    }
    let (mut held_out, mut people_with_too_few) = (Vec::new(), 0);
    for (person, mut candidates) in people.into_iter().enumerate() {
        if holdout > 0 && candidates.len() <= holdout {
            people_with_too_few += 1;
            continue;
        }
        Random::new(seed, Purpose::Split, person as u64).shuffle(&mut candidates);
        // Images without copies go first, which keeps the count at `holdout` wherever that is possible.
        candidates.sort_by_key(|same| Reverse(same.len() == 1));
        held_out.extend(candidates.into_iter().filter(|same| !data.has_seen_any(same)).take(holdout));
    }
    (held_out, people_with_too_few)
}

impl Dataset {
    /// Whether the source says which images to hold out.
    pub fn has_own_split(&self) -> bool {
        self.origins.iter().any(|origin| origin.held_out)
    }

    fn holds_out_any(&self, images: &[usize]) -> bool {
        images.iter().any(|&index| self.origins[index].held_out)
    }

    fn has_seen_any(&self, images: &[usize]) -> bool {
        images.iter().any(|&index| self.origins[index].seen)
    }

    /// Mends the set's own split, if it has one, and says in `ignored` what that took.
    ///
    /// A picture on both sides loses its training copies, or its held-out ones if a person has nothing else to
    /// train on. People who are only held out go, since a classifier cannot name them.
    pub fn for_training(mut self) -> Self {
        if !self.has_own_split() {
            return self;
        }
        let (copies, is_held) = (self.copies(), |index: usize| self.origins[index].held_out);
        let people_in = |images: &mut dyn Iterator<Item = usize>| {
            let mut is_in = vec![false; self.classes.len()];
            images.for_each(|index| is_in[self.labels[index]] = true);
            is_in
        };
        let is_trained = people_in(&mut (0..self.labels.len()).filter(|&index| !is_held(index)));
        let has_own =
            people_in(&mut copies.iter().filter(|same| !self.holds_out_any(same)).flatten().copied());

        let (mut kept, mut leaks) = (vec![false; self.labels.len()], Vec::new());
        for same in &copies {
            let is_needed = same.iter().any(|&index| !is_held(index) && !has_own[self.labels[index]]);
            let stays_held = self.holds_out_any(same) && !is_needed;
            for &index in same.iter().filter(|&&index| is_trained[self.labels[index]]) {
                kept[index] = is_held(index) == stays_held;
                leaks.extend((!kept[index]).then(|| self.origins[index].name.clone()));
            }
        }
        let strangers = self.classes.iter().zip(is_trained).filter(|(_, is_trained)| !is_trained);
        self.ignored.strangers = strangers.map(|(name, _)| name.clone()).collect();
        self.ignored.leaks = leaks;
        self.retain(&kept);
        self
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::super::testing::{flat_images, seeded};
    use super::super::{Ignored, Manifest};
    use super::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_picture_is_on_both_sides(people in vec(vec(0..24_u8, 1..9), 1..6), holdout in 0..4_usize, seed: u64) {
            let (data, levels) = (flat_images(&people), people.concat());
            let split = Split::new(&data, holdout, seed);
            prop_assert_eq!(&split, &Split::new(&data, holdout, seed));

            let mut all = [&split.train[..], &split.holdout].concat();
            all.sort();
            prop_assert!(all.into_iter().eq(0..levels.len()));
            let pictures = |side: &[usize]| side.iter().map(|&index| levels[index]).collect::<HashSet<_>>();
            prop_assert!(pictures(&split.train).is_disjoint(&pictures(&split.holdout)));

            prop_assert!(data.by_person(split.train).iter().all(|own| !own.is_empty()));
            let held: Vec<usize> = data.by_person(split.holdout).iter().map(|own| pictures(own).len()).collect();
            prop_assert!(held.iter().all(|&count| count == 0 || count == holdout));
            prop_assert_eq!(split.people_with_too_few, held.iter().filter(|&&count| count < holdout).count());
        }

        #[test]
        fn a_later_run_holds_out_nothing_that_the_first_trained_on(
            people in vec(vec(0..24_u8, 1..9), 1..6),
            holdouts in [0..4_usize, 0..4_usize],
            seeds: [u64; 2],
        ) {
            let after = |earlier: &Split| {
                let mut data = flat_images(&people);
                Manifest::new(&data, earlier).mark_seen(&mut data);
                Split::new(&data, holdouts[1], seeds[1])
            };
            let first = Split::new(&flat_images(&people), holdouts[0], seeds[0]);
            let second = after(&first);
            prop_assert!(second.holdout.iter().all(|image| first.holdout.contains(image)));
            prop_assert!(holdouts[0] != holdouts[1] || second == first);
            // Resuming finds the split again from the run's own record.
            prop_assert_eq!(after(&second), second);
        }

        #[test]
        fn a_sets_own_split_is_kept_but_for_its_leaks(people in vec(vec((0..24_u8, any::<bool>()), 1..9), 1..6)) {
            let levels: Vec<Vec<u8>> = people.iter().map(|own| own.iter().map(|image| image.0).collect()).collect();
            let mut given = flat_images(&levels);
            given.origins.iter_mut().zip(people.concat()).for_each(|(origin, image)| origin.held_out = image.1);
            let mended = given.clone().for_training();
            for data in [&given, &mended] {
                let Split { train, holdout, .. } = Split::new(data, 1, 0);
                let pictures = |side: Vec<usize>| side.into_iter().map(|index| data.images().nth(index)).collect::<HashSet<_>>();
                prop_assert!(pictures(train).is_disjoint(&pictures(holdout)));
            }

            let described = |data: &Dataset| -> Vec<_> {
                let images = data.images().zip(&data.labels).zip(&data.origins);
                images.map(|((pixels, &label), origin)| (pixels[0], data.classes[label].clone(), origin.clone())).collect()
            };
            let (before, mut expected) = (described(&given), described(&given));
            let Ignored { leaks, strangers, .. } = &mended.ignored;
            expected.retain(|(_, person, origin)| !leaks.contains(&origin.name) && !strangers.contains(person));
            prop_assert_eq!(described(&mended), expected);
            for (level, _, origin) in before.iter().filter(|image| leaks.contains(&image.2.name)) {
                prop_assert!(before.iter().any(|other| other.0 == *level && other.2.held_out != origin.held_out));
            }
            prop_assert_eq!(strangers.len(), people.iter().filter(|own| own.iter().all(|image| image.1)).count());

            let split = Split::new(&mended, 0, 0);
            prop_assert!(split.holdout.iter().copied().eq((0..mended.labels.len()).filter(|&index| mended.origins[index].held_out)));
            prop_assert!(mended.by_person(split.train).iter().all(|own| !own.is_empty()));
        }
    }

    #[test]
    fn the_count_is_exact_where_a_person_has_enough_single_images() {
        let data = flat_images(&[vec![1, 1, 2, 3, 4], vec![5, 6, 7], vec![8, 8, 9]]);
        let splits: Vec<Split> = (0..20).map(|seed| Split::new(&data, 2, seed)).collect();
        assert!(splits.iter().all(|split| split.holdout.len() == 4 && split.people_with_too_few == 1));
        assert!(splits.iter().any(|split| *split != splits[0]));
    }
}

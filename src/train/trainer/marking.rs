//! Scoring between epochs, which the ranks share out.

use anyhow::{Context, Result};

use super::Trainer;
use crate::backend::{NonFinite, Scored, Session};
use crate::tape::Sample;
use crate::train::scoring::{self, ClassMeans, ClassSums, Marks, PIECE};
use crate::train::supply::Supply;

impl Trainer<'_> {
    pub(super) fn class_means(&mut self, images_each: usize) -> Result<Option<ClassMeans>> {
        if self.untrained.is_none() {
            return Ok(None);
        }
        let people = self.data.by_person(self.split.train.iter().copied());
        let images = people.iter().flat_map(|own| own.iter().take(images_each));
        let samples: Vec<Sample> = images.map(|&index| self.data.sample(index)).collect();
        let mut sums =
            ClassSums::new(people.len(), self.session.embedding_width(), self.recipe.loss.raw_features);
        self.in_rounds(
            samples,
            |session, piece| Ok(Scored { embeddings: session.embed(piece)?, scores: Vec::new() }),
            |named, scored| sums.add(named, scored.embeddings),
        )?;
        Ok(Some(sums.into_means()))
    }

    pub(super) fn mark(&mut self, means: Option<&ClassMeans>) -> Result<Marks> {
        self.score(self.split.holdout.iter().map(|&index| self.data.sample(index)).collect(), means)
    }

    pub(super) fn score(&mut self, samples: Vec<Sample>, means: Option<&ClassMeans>) -> Result<Marks> {
        let mut marks = Marks::default();
        let score = |session: &mut Session, piece: &[Sample]| scoring::score(session, means, piece);
        self.in_rounds(samples, score, |named, scored| marks.add(named, scored))?;
        if !marks.entropy.is_finite() {
            return Err(NonFinite { step: self.taken }).context("the scores have overflowed");
        }
        Ok(marks)
    }

    /// In each round every rank runs a piece of the samples, and `add` gets those of all ranks, in their order and as
    /// the dataset names them. No epoch may be under way.
    fn in_rounds(
        &mut self,
        samples: Vec<Sample>,
        run: impl Fn(&mut Session, &[Sample]) -> Result<Scored>,
        mut add: impl FnMut(&[Sample], Scored),
    ) -> Result<()> {
        let team = self.team().clone();
        let rounds = samples.chunks(team.rank().count * PIECE.next_multiple_of(self.batch()));
        let pieces = rounds.map(|round| &round[team.rank().part(round.len())]);
        let mut supply = Supply::new(pieces.clone().flatten().copied().collect(), self.conveyor.as_ref())?;
        for piece in pieces {
            let (mut named, mut own) = (Vec::new(), Scored::default());
            while named.len() < piece.len() {
                let taken = supply.take(&mut self.session, piece.len() - named.len())?;
                let Scored { embeddings, scores } = run(&mut self.session, &taken.placed)?;
                named.extend(taken.named);
                own.embeddings.extend(embeddings);
                own.scores.extend(scores);
            }
            let all = Scored {
                embeddings: team.concatenate(own.embeddings)?,
                scores: team.concatenate(own.scores)?,
            };
            add(&team.concatenate(named)?, all);
        }
        Ok(())
    }
}

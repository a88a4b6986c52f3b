//! Seeded random changes to a cache, each held to a plain list of tokens in f64.

mod check;
mod list;
mod policy;
mod step;
mod subject;

use crate::support::backends::gpu;
use attnscope::{Backend, CacheType, Cpu, Error, KvCache, Reference, Stream};
use fastrand::Rng;
use list::List;
use policy::{Policy, SEQUENCES};
use step::{Kind, Step};
use subject::{Change, Subject};

const CHANGES: usize = 150;

const EVERYTHING: Policy = Policy {
    features: 16,
    cache_type: CacheType::F32,
    window: None,
    kept: 0,
    heavy: None,
    margin: 0,
    has_rope: false,
    page_size: 4,
    capacity: Some(72),
};
const WINDOW: Policy = Policy {
    window: Some(7),
    kept: 3,
    margin: 4,
    has_rope: true,
    capacity: Some(68),
    ..EVERYTHING
};
const HEAVY: Policy =
    Policy { window: Some(4), kept: 2, heavy: Some(5), margin: 0, capacity: Some(64), ..WINDOW };

/// Each backend's `Stream`, and then a `KvCache` without and with padding. Each has its own seed.
fn drive_everywhere(policy: Policy) {
    let (config, backends) = (policy.config(), [&Reference as &dyn Backend, &Cpu, gpu()]);
    let host = |index: usize| Subject::Host(Stream::new(backends[index], &config).unwrap().into());
    let device = || Subject::Device(gpu(), KvCache::new(gpu(), &config).unwrap().into());
    let subjects = [
        ("Reference", host(0), true),
        ("Cpu", host(1), true),
        ("Gpu", host(2), true),
        ("KvCache", device(), false),
        ("KvCache with padding", device(), true),
    ];
    for (seed, (name, subject, may_pad)) in (0..).zip(subjects) {
        let (lists, rng) = (vec![List::default(); SEQUENCES], Rng::with_seed(seed));
        Driver { policy, subject, lists, may_pad, backends, rng, log: name.into() }.run();
    }
}

#[test]
fn a_cache_of_everything_is_a_list_of_tokens() {
    drive_everywhere(EVERYTHING);
}

#[test]
fn so_is_one_that_grows_and_rounds_to_bf16() {
    let cache_type = CacheType::BF16;
    drive_everywhere(Policy {
        cache_type,
        has_rope: true,
        page_size: 5,
        capacity: None,
        ..EVERYTHING
    });
}

#[test]
fn so_is_a_window_with_kept_tokens_and_a_margin() {
    drive_everywhere(WINDOW);
    drive_everywhere(Policy { window: Some(1), margin: 0, page_size: 1, capacity: None, ..WINDOW });
}

#[test]
fn so_is_a_window_with_heavy_keys() {
    drive_everywhere(HEAVY);
}

/// The last block of each row has 8 features.
#[test]
fn so_is_a_cache_in_q8() {
    drive_everywhere(Policy { features: 40, cache_type: CacheType::Q8, ..WINDOW });
}

#[test]
fn so_is_a_cache_in_q4() {
    drive_everywhere(Policy { features: 40, cache_type: CacheType::Q4, ..HEAVY });
}

struct Driver {
    policy: Policy,
    subject: Subject,
    lists: Vec<List>,
    may_pad: bool,
    /// Where saved sequences go on their way back.
    backends: [&'static dyn Backend; 3],
    rng: Rng,
    /// All that has been done, for a failure's message.
    log: String,
}

impl Driver {
    /// A cache on a device that reads nothing back cannot tell padding from tokens.
    fn guesses(&self) -> bool {
        let Policy { window, capacity, margin, .. } = self.policy;
        let reads_back = window.is_none() || capacity.is_some() || margin > 0;
        self.may_pad && !reads_back && matches!(self.subject, Subject::Device(..))
    }

    fn run(mut self) {
        let (mut refusals, mut steps) = (0, 0);
        for _ in 0..CHANGES {
            let (change, resumed) = self.random_change();
            let dropped = self.dropped_encoder(&change);
            let free = self.subject.free_tokens();
            self.log += &format!("\n{change:?}");
            match self.subject.make(&change, dropped) {
                Ok(output) => {
                    if let (Change::Step(step), Some(output)) = (&change, &output) {
                        check::check(&self.log, output, &self.policy, step, &self.lists);
                        steps += 1;
                    }
                    self.apply(&change, resumed);
                }
                Err(error) => {
                    self.log += ": refused";
                    refusals += usize::from(matches!(error, Error::Limit { .. }));
                    self.check_refusal(&change, &error, free);
                }
            }
            // Asking may make a cache on a device catch up, so it must also do without.
            if self.rng.u8(..4) == 0 {
                for (sequence, list) in self.lists.iter().enumerate() {
                    let found = self.subject.tokens(sequence);
                    let is_right =
                        found.map_or(self.guesses(), |found| found == list.tokens() as u64);
                    assert!(is_right, "{found:?} tokens in {sequence}: {}", self.log);
                }
            }
        }
        assert!(steps > CHANGES / 4, "only {steps} steps ran: {}", self.log);
        assert_eq!(refusals > 0, self.policy.capacity.is_some(), "{}", self.log);
        for sequence in 0..SEQUENCES {
            self.subject.make(&Change::Truncate { sequence, tokens: 0 }, None).unwrap();
        }
        assert_eq!(self.subject.free_tokens(), self.policy.capacity, "{}", self.log);
    }

    /// With the list that a resumed sequence stands for.
    fn random_change(&mut self) -> (Change, Option<List>) {
        let [sequence, other] = [(); 2].map(|()| self.rng.usize(..SEQUENCES));
        let tokens = self.lists[sequence].tokens();
        let change = match self.rng.u8(..20) {
            0..2 => Change::Fork { from: other, to: sequence },
            2..5 => Change::Truncate {
                sequence,
                tokens: (tokens + 1).saturating_sub(self.rng.usize(..8)),
            },
            5..7 => Change::Truncate { sequence, tokens: self.rng.usize(..4).saturating_sub(1) },
            7..9 => return self.through_another_cache(other, sequence),
            _ => Change::Step(Step::random(&mut self.rng, &self.policy, &self.lists, self.may_pad)),
        };
        match change {
            // A cache that guesses cannot tell which truncations to refuse.
            Change::Truncate { tokens, .. }
                if self.guesses()
                    && (self.policy.heavy.is_some()
                        || !self.lists[sequence].can_truncate(&self.policy, tokens)) =>
            {
                (Change::Truncate { sequence, tokens: 0 }, None)
            }
            _ => (change, None),
        }
    }

    /// A sequence takes a step in a cache with other pages, on any backend, and comes back.
    fn through_another_cache(&mut self, from: usize, to: usize) -> (Change, Option<List>) {
        let policy = Policy { page_size: 3, capacity: None, ..self.policy };
        let backend = self.rng.usize(..self.backends.len());
        let mut stream = Stream::new(self.backends[backend], &policy.config()).unwrap();
        let saved = self.subject.save(from);
        (0..SEQUENCES).for_each(|sequence| stream.resume(sequence, &saved).unwrap());

        let mut lists = vec![self.lists[from].clone(); SEQUENCES];
        let change = Change::Step(Step::random(&mut self.rng, &policy, &lists, true));
        self.log += &format!("\nsave {from}, and on backend {backend}: {change:?}");
        let mut other = Subject::Host(stream.into());
        let output = other.make(&change, None).unwrap().unwrap();
        let Change::Step(step) = &change else { unreachable!() };
        check::check(&self.log, &output, &policy, step, &lists);
        append(&mut lists, &policy, step);
        let sequence = step.arrivals[0].sequence;
        (Change::Resume { sequence: to, saved: other.save(sequence) }, Some(lists.remove(sequence)))
    }

    /// Now and then records a change that will never run. Its encoder is dropped at once, or else
    /// returned, to be dropped after `next` has been recorded.
    fn dropped_encoder(&mut self, next: &Change) -> Option<attnscope::wgpu::CommandEncoder> {
        if matches!(self.subject, Subject::Host(_)) || self.rng.u8(..3) > 0 {
            return None;
        }
        let ((change, _), free) = (self.random_change(), self.subject.free_tokens());
        let encoder = self.subject.record_only(&change)?;
        // `next` is admitted as if the encoder would run, so it must not count on that.
        let stands_alone = match next {
            Change::Truncate { .. } => false,
            // Without a window, the lengths tell how many columns per-key results get.
            Change::Step(step) if step.mask_and_bias.is_some() && self.policy.window.is_none() => {
                false
            }
            _ => free.is_none_or(|free| free >= self.most_needed(next)),
        };
        let is_late = stands_alone && self.rng.u8(..3) > 0;
        self.log +=
            &format!("\n(dropped {}: {change:?})", if is_late { "late" } else { "at once" });
        is_late.then_some(encoder)
    }

    fn apply(&mut self, change: &Change, resumed: Option<List>) {
        let Self { policy, lists, log, .. } = self;
        match *change {
            Change::Step(ref step) => append(lists, policy, step),
            Change::Fork { from, to } => lists[to] = lists[from].clone(),
            Change::Truncate { sequence, tokens } => {
                assert!(lists[sequence].can_truncate(policy, tokens), "not refused: {log}");
                lists[sequence].truncate(policy, tokens);
            }
            Change::Resume { sequence, .. } => lists[sequence] = resumed.unwrap(),
        }
    }

    /// The most room in the pool that a change could need, in tokens.
    fn most_needed(&self, change: &Change) -> usize {
        let page_size = self.policy.page_size;
        let with_slack = |tokens: usize| tokens.next_multiple_of(page_size) + page_size;
        match change {
            // A cache on a device cannot see how many rows are padding.
            Change::Step(step) if !step.is_packed => SEQUENCES * with_slack(step.q.dim().2),
            Change::Step(step) => step.arrivals.iter().map(|own| with_slack(own.rows)).sum(),
            Change::Fork { .. } => {
                let Policy { kept, heavy, window, .. } = self.policy;
                heavy.zip(window).map_or(0, |(heavy, window)| with_slack(kept + heavy + window))
            }
            Change::Resume { saved, .. } => with_slack(saved.tokens() as usize),
            _ => 0,
        }
    }

    fn check_refusal(&self, change: &Change, error: &Error, free: Option<usize>) {
        let is_justified = match (change, error) {
            (Change::Truncate { sequence, tokens }, Error::Argument { name: "tokens", .. }) => {
                !self.lists[*sequence].can_truncate(&self.policy, *tokens)
            }
            (_, Error::Limit { limit: "capacity", .. }) => {
                free.is_some_and(|free| free < self.most_needed(change))
            }
            _ => false,
        };
        assert!(is_justified, "{error}, with {free:?} tokens free: {}", self.log);
    }
}

fn append(lists: &mut [List], policy: &Policy, step: &Step) {
    for arrival in step.arrivals.iter().filter(|_| step.kind == Kind::Appending) {
        lists[arrival.sequence].append(policy, step, arrival);
    }
}

//! The two kinds of cache, behind one set of changes.

use super::step::Step;
use crate::device::{encoder, upload};
use attnscope::{CacheStep, Gpu, KvCache, Output, Result, SavedSequence, Stream, wgpu};

pub enum Change {
    Step(Step),
    Fork { from: usize, to: usize },
    Truncate { sequence: usize, tokens: usize },
    Resume { sequence: usize, saved: SavedSequence },
}

impl std::fmt::Debug for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Step(step) => step.fmt(f),
            Self::Fork { from, to } => write!(f, "fork {from} to {to}"),
            Self::Truncate { sequence, tokens } => write!(f, "truncate {sequence} to {tokens}"),
            Self::Resume { sequence, saved } => {
                write!(f, "resume {} tokens in {sequence}", saved.tokens())
            }
        }
    }
}

pub enum Subject {
    Host(Box<Stream>),
    Device(&'static Gpu, Box<KvCache>),
}

impl Subject {
    /// Only a step has results. An `earlier` encoder is dropped once the change has been recorded.
    pub fn make(
        &mut self,
        change: &Change,
        earlier: Option<wgpu::CommandEncoder>,
    ) -> Result<Option<Output>> {
        let stream = match self {
            Self::Host(stream) => stream,
            Self::Device(gpu, cache) => {
                let mut encoder = encoder(gpu);
                let step = record(gpu, cache, change, &mut encoder);
                drop(earlier);
                // Even after an error, which must have recorded nothing.
                gpu.queue().submit([encoder.finish()]);
                return step?.map(|step| step.read()).transpose();
            }
        };
        match change {
            Change::Step(step) if step.is_packed => {
                stream.push_packed(&step.attention(), &step.inputs(), &step.sequences()).map(Some)
            }
            Change::Step(step) => stream.push(&step.attention(), &step.inputs()).map(Some),
            Change::Fork { from, to } => stream.fork(*from, *to).map(|()| None),
            Change::Truncate { sequence, tokens } => {
                stream.truncate(*sequence, *tokens as u64).map(|()| None)
            }
            Change::Resume { sequence, saved } => stream.resume(*sequence, saved).map(|()| None),
        }
    }

    /// An encoder with this change, if the cache records any and takes this one.
    pub fn record_only(&mut self, change: &Change) -> Option<wgpu::CommandEncoder> {
        let Self::Device(gpu, cache) = self else { return None };
        let mut encoder = encoder(gpu);
        record(gpu, cache, change, &mut encoder).ok().map(|_| encoder)
    }

    pub fn save(&mut self, sequence: usize) -> SavedSequence {
        match self {
            Self::Host(stream) => stream.save(sequence).unwrap(),
            Self::Device(_, cache) => cache.save(sequence).unwrap(),
        }
    }

    pub fn tokens(&mut self, sequence: usize) -> Option<u64> {
        match self {
            Self::Host(stream) => stream.tokens(sequence).ok(),
            Self::Device(_, cache) => cache.tokens(sequence).ok(),
        }
    }

    pub fn free_tokens(&mut self) -> Option<usize> {
        match self {
            Self::Host(stream) => stream.free_tokens(),
            Self::Device(_, cache) => cache.free_tokens(),
        }
    }
}

fn record(
    gpu: &Gpu,
    cache: &mut KvCache,
    change: &Change,
    encoder: &mut wgpu::CommandEncoder,
) -> Result<Option<CacheStep>> {
    match change {
        Change::Step(step) => {
            let (attn, inputs) = (step.attention(), upload(gpu, &step.inputs()));
            let mut bound = cache.bind(&attn, &inputs, &cache.allocate_outputs(&attn, &inputs)?)?;
            match step.is_packed {
                true => cache.record_packed(&mut bound, &step.sequences(), encoder)?,
                false => cache.record(&mut bound, encoder)?,
            }
            return Ok(Some(bound));
        }
        Change::Fork { from, to } => cache.fork(*from, *to, encoder)?,
        Change::Truncate { sequence, tokens } => {
            cache.truncate(*sequence, *tokens as u64, encoder)?
        }
        Change::Resume { sequence, saved } => cache.resume(*sequence, saved, encoder)?,
    }
    Ok(None)
}
